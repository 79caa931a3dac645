"""Measures the time, CPU and memory that processes spend on some work."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil

from tests.support.processes import process_tree

MB = 10**6


@dataclass(frozen=True)
class Cost:
    """The wall time and the CPU time of some work."""

    seconds: float
    cpu: dict[str, float]
    """Seconds for each part. This process is the `client`."""

    def cpu_ms(self, steps, part=None):
        return 1000 * (self.cpu[part] if part else sum(self.cpu.values())) / steps


def measure(work, parts):
    """Return the result of `work()` and its cost. `parts` names lists of pids, whose descendants count too."""
    before = {name: _cpu_seconds(pids) for name, pids in parts.items()}
    cpu_before = time.process_time()
    began = time.perf_counter()
    result = work()
    seconds = time.perf_counter() - began
    own = time.process_time() - cpu_before
    cpu = {name: _cpu_seconds(pids) - before[name] for name, pids in parts.items()}
    return result, Cost(seconds, cpu | {"client": own})


def _cpu_seconds(pids):
    total = 0
    for process in (process for pid in pids for process in process_tree(pid)):
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def start(cluster):
    """Start the mesh. Returns its parts."""
    started = cluster.up()
    orchestrator = started.pop("orchestrator")
    workers = [worker.pid for worker in started.values()]
    return {"store": [cluster.store.pid], "orchestrator": [orchestrator.pid], "workers": workers}


def resident(pids):
    return sum(psutil.Process(pid).memory_info().rss for pid in pids)


def stored(redis):
    """Bytes in use, without the buffers that come and go."""
    memory = redis.info("memory")
    return memory["used_memory"] - memory["mem_clients_normal"] - memory["mem_aof_buffer"]


@contextmanager
def peaks(**gauges):
    """The highest value of each gauge during the block, read twenty times a second and at the end."""
    highest = {name: gauge() for name, gauge in gauges.items()}
    done = threading.Event()

    def watch():
        last = False
        while not last:
            last = done.wait(0.05)
            highest.update({name: max(highest[name], gauge()) for name, gauge in gauges.items()})

    with ThreadPoolExecutor(1) as thread:
        watching = thread.submit(watch)
        try:
            yield highest
        finally:
            done.set()
        watching.result()
