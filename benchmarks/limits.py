"""Measures how four workers with a deep backlog use one limit, as seen by the HTTP server that they call.

Each limit is measured from a cold start, and again after all four workers were killed and replaced.
"Use" leaves out the first two seconds, because the initial burst would inflate it. "Worst" covers all the time.
"""

import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import accumulate

from benchmarks.clusters import cluster_of, single_step
from benchmarks.report import conclude, options
from tests.support.processes import until

WORKERS = 4
TARGET_USE = 0.95
RAMP_SECONDS = 2
DOWN_SECONDS = 3


class Rate:
    """A limit on requests a second."""

    call_seconds = 0.05

    def __init__(self, per_second):
        self.per_second = self.allowed = per_second
        self.name = f"{per_second} requests/s"
        self.limit = {"requests_per_minute": 60 * per_second}

    def use(self, calls, start, end):
        return sum(start <= began < end for began, _ in calls) / (self.per_second * (end - start))

    def worst(self, calls):
        """The most calls by which a window of any length exceeds the rate. The limit's burst allows some."""
        ahead = [count - self.per_second * began for count, (began, _) in enumerate(sorted(calls))]
        return max(now - least + 1 for now, least in zip(ahead, accumulate(ahead, min), strict=True))


class Concurrency:
    """A limit on calls at once."""

    call_seconds = 0.5

    def __init__(self, slots):
        self.allowed = slots
        self.per_second = slots / self.call_seconds
        self.name = f"{slots} at once"
        self.limit = {"concurrency": slots}

    def use(self, calls, start, end):
        return sum(max(0, min(ended, end) - max(began, start)) for began, ended in calls) / self.allowed / (end - start)

    def worst(self, calls):
        changes = sorted([(began, 1) for began, _ in calls] + [(ended, -1) for _, ended in calls])
        return max(accumulate(change for _, change in changes))


@contextmanager
def called_server(call_seconds):
    """Yield the port of a server, and a list of when each call to it began and ended."""
    calls = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            began = time.monotonic()
            time.sleep(call_seconds)
            calls.append((began, time.monotonic()))
            self.send_response_only(200)
            self.end_headers()

    class Server(ThreadingHTTPServer):
        request_queue_size = 1024

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_port, calls
        finally:
            server.shutdown()


def run_workers(cluster, calls, seconds):
    """Start the workers, let them work, kill them all. Returns the period in which use is measured."""
    before = len(calls)
    workers = [cluster.spawn("worker", "call") for _ in range(WORKERS)]
    until(lambda: len(calls) > before)
    for worker in workers:
        worker.ready()
    start = time.monotonic() + RAMP_SECONDS
    time.sleep(RAMP_SECONDS + seconds)
    end = time.monotonic()
    for worker in workers:
        worker.kill()
    time.sleep(DOWN_SECONDS)
    return start, end


def trial(kind, seconds):
    mesh = single_step("call", limits=["server"]) | {"limits": {"server": kind.limit}}
    with called_server(kind.call_seconds) as (port, calls), cluster_of(mesh) as cluster:
        cluster.orchestrator()
        cluster.client.submit_many("call", [{"port": port}] * round(kind.per_second * (4 * seconds + 30)))
        cold = run_workers(cluster, calls, seconds)
        first = list(calls)
        again = run_workers(cluster, calls, seconds)
    yield "a cold start", kind.use(calls, *cold), kind.worst(first)
    yield "all workers were down", kind.use(calls, *again), kind.worst(calls)


def main(rate, slots, seconds):
    found = [(kind, *phase) for kind in (Rate(rate), Concurrency(slots)) for phase in trial(kind, seconds)]
    rows = [(kind.name, after, f"{use:.1%}", f"{worst:.1f}", kind.allowed) for kind, after, use, worst in found]
    return conclude(
        f"{WORKERS} workers and one limit, {seconds} s each. Worst: calls beyond the rate in any window, or at once",
        [("Limit", "After", "Use", "Worst", "Allowed"), *rows],
        {
            f"at least {TARGET_USE:.0%} of each limit is used": all(use >= TARGET_USE for _, _, use, _ in found),
            "no limit is exceeded": all(worst <= kind.allowed for kind, _, _, worst in found),
        },
    )


if __name__ == "__main__":
    args = options(
        __doc__,
        rate=(50, "the rate limit, in requests a second"),
        slots=(20, "the concurrency limit; each call takes half a second"),
        seconds=(10, "the length of each measurement"),
    )
    sys.exit(main(**vars(args)))
