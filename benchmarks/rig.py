"""A mesh of real processes in a temporary folder, and what its processes cost."""

import asyncio
import json
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from rolemesh import AsyncClient
from tests.cluster import Cluster, write_project

HANDLERS = Path(__file__).with_name("handlers.py")


@contextmanager
def scratch():
    with tempfile.TemporaryDirectory(prefix="rolemesh-benchmark-") as folder:
        yield Path(folder)


@contextmanager
def cluster_of(mesh, **options):
    """A store for this mesh, given as a dict whose handlers are in `handlers`. No other process is started."""
    with scratch() as folder:
        text = json.dumps({"name": "bench", **mesh}, indent=2)
        with Cluster(write_project(folder, text, handlers=HANDLERS.read_text("utf-8")), **options) as cluster:
            yield cluster


def single_step(role, **settings):
    """A mesh whose one workflow has one step, both named after the role and its handler."""
    return {
        "roles": {role: {"handler": f"handlers:{role}", **settings}},
        "workflows": {role: {"steps": {role: {"role": role}}, "output": f"{{{{ steps.{role}.output }}}}"}},
    }


def outputs_of(cluster, workflow, inputs, timeout=600):
    """Submit the runs, and wait for them all."""

    async def run_all():
        async with AsyncClient(cluster.mesh.name, cluster.store.url) as client:
            runs = await client.submit_many(workflow, inputs)
            return await asyncio.gather(*(run.result(timeout) for run in runs))

    return asyncio.run(run_all())


def pids_of(cluster):
    return [cluster.store.pid, *(process.pid for process in cluster.processes)]


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float


def measure(work, pids):
    """What `work()` returns, and its cost: the CPU of this process, of those given, and of their children."""
    cpu, began = _cpu_seconds(pids), time.perf_counter()
    result = work()
    return result, Cost(time.perf_counter() - began, _cpu_seconds(pids) - cpu)


def _cpu_seconds(pids):
    parents = [psutil.Process(pid) for pid in pids]
    family = parents + [child for parent in parents for child in parent.children(recursive=True)]
    return time.process_time() + sum(sum(process.cpu_times()[:4]) for process in family)
