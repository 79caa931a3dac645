"""Times a small and a large case of starting a run, and of reading one, through each interface that users call.

A run's one step returns its input. The runs that are read have ended, and are in Redis. Calls are made one at a time.
CPU is that of the caller and the API server together, without the store, the orchestrator and the workers.
"""

import os
import random
import secrets
import statistics
import sys
import time
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import httpx2
import psutil

from benchmarks.adapters.script import script
from benchmarks.clusters import cluster_of
from benchmarks.interfaces import callers
from benchmarks.report import hardware, options, table
from rolemesh import Client
from tests.support.provider import Provider

OUTPUT = "Done."
MIN_CALLS = 3


class Timing(NamedTuple):
    """The milliseconds of one call."""

    median: float
    cpu: float


def mesh_for(provider_url, turns):
    exposed = {"expose": ["chat", "mcp", "a2a"]}
    each = {"steps": {"each": {"role": "echo", "for_each": "{{ input }}"}}, "output": OUTPUT, **exposed}
    return {
        "models": {"chat": {"model": "any", "base_url": provider_url}},
        "tools": {"read_page": {"handler": "benchmarks.adapters.pages:read_page", "effect": "read"}},
        "roles": {
            "echo": {"handler": "handlers:echo", "concurrency": 200},
            "reader": {"model": "chat", "prompt": "Read every page.", "tools": ["read_page"], "max_tool_calls": turns},
        },
        "workflows": {
            "echo": {"role": "echo", **exposed},
            "few": each,
            "many": each,
            "agent": {"role": "reader", "budget": {"tokens": 10**9}, **exposed},
        },
    }


def document(size):
    """Return words that compress about as well as prose does."""
    chance = random.Random(0)
    words = ["".join(chance.choices("etaoinshrdlu", k=chance.randint(2, 9))) for _ in range(5000)]
    return " ".join(chance.choices(words, k=size // 3))[:size].strip()


@contextmanager
def served_mesh(steps, turns, **env):
    """Yield the cluster, the server's process and a caller for each interface, with the runs to read in place."""
    env["PYTHONPATH"] = os.pathsep.join(sys.path)
    with (
        Provider(partial(script, turns=turns)) as provider,
        cluster_of(mesh_for(provider.url, turns), env=env) as cluster,
    ):
        api = cluster.spawn("serve", "--port", "0", ROLEMESH_API_TOKEN=secrets.token_hex())
        cluster.up()
        for workflow, value in {"few": [1, 2, 3], "many": list(range(steps)), "agent": "Read."}.items():
            cluster.client.submit(workflow, value, id=workflow).result(600)
        provider.requests.clear()
        url = api.ready().events("api ready")[0]["url"]
        key = cluster.client.create_key("benchmark", ["submit", "read"])
        headers = {"Authorization": f"Bearer {key}"}
        with (
            Client(url=url, token=key) as remote,
            httpx2.Client(base_url=url, headers=headers, timeout=120, trust_env=False) as http,
        ):
            by_name = {
                "Python client": callers.PythonClient(cluster.client),
                "Client over HTTP": callers.PythonClient(remote),
                "Command line": callers.CommandLine(cluster),
                "HTTP API": callers.HttpApi(http),
                "Console": callers.Console(http),
                "Chat Completions": callers.ChatCompletions(http),
                "MCP": callers.Mcp(http),
                "A2A": callers.A2a(http),
            }
            yield cluster, psutil.Process(api.pid), by_name


def timed(call, expected, server, seconds):
    """Make the call once to warm up, and then for this long. Its answer must hold the `expected` text."""

    def cpu_seconds():
        return time.process_time() + sum(os.times()[2:4]) + sum(server.cpu_times()[:2])

    call()
    times = []
    cpu_before = cpu_seconds()
    while len(times) < MIN_CALLS or sum(times) < seconds:
        began = time.perf_counter()
        answer = call()
        times.append(time.perf_counter() - began)
        if expected not in answer:
            raise SystemExit(f"{call.func.__qualname__} gave {answer[:500]!r}, which lacks {expected!r}")
    return Timing(1000 * statistics.median(times), 1000 * (cpu_seconds() - cpu_before) / len(times))


def main():
    args = options(
        __doc__,
        kilobytes=(1000, "the size of the long text"),
        steps=(5000, "the items of the large run"),
        turns=(200, "the turns of the agent, each with a tool's result of 2 KB"),
        seconds=(2.0, "how long to repeat each call"),
    )
    texts = {"Run a short text": "What is the time?", f"Run {args.kilobytes:,} KB": document(1000 * args.kilobytes)}
    reads = {
        "Read 3 steps": ("few", None),
        f"Read {args.steps:,} steps": ("many", None),
        f"Read {args.turns:,} turns": ("agent", "reader"),
    }
    timings = {}
    with served_mesh(args.steps, args.turns) as (_, server, by_name):
        measure = partial(timed, server=server, seconds=args.seconds)
        for name, caller in by_name.items():
            timings[name] = [measure(partial(caller.run, text), text[:100]) for text in texts.values()]
            timings[name] += [caller.read and measure(partial(caller.read, *read), OUTPUT) for read in reads.values()]
    print(f"Interfaces\n{hardware()}")
    for title, field in {"Median ms": "median", "CPU ms": "cpu"}.items():
        rows = [(name, *(f"{getattr(t, field):,.1f}" if t else "" for t in row)) for name, row in timings.items()]
        print(f"\n{table([(title, *texts, *reads), *rows])}")


if __name__ == "__main__":
    main()
