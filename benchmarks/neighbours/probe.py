"""Runs small probe runs on a mesh while a noisy neighbour keeps it busy."""

import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from multiprocessing import get_context
from typing import NamedTuple

import psutil

from benchmarks.clusters import cluster_of
from rolemesh import Client
from tests.support.processes import until

TIMEOUT = 900
"""Seconds for any one thing that a case waits for."""


class Probe(NamedTuple):
    """How long one probe run took, and the CPU seconds that the leader and the store used meanwhile."""

    seconds: float
    leader_cpu: float
    store_cpu: float


@dataclass(frozen=True)
class Phase:
    """The measurements of one action of a neighbour."""

    name: str
    seconds: float
    probes: list[Probe]
    takeovers: int

    @property
    def row(self):
        most = (f"{max(column):.2f}" for column in zip(*self.probes, strict=True))
        return self.name, f"{self.seconds:.1f}", len(self.probes), *most, self.takeovers


def _probe(url, pids, flag):
    """Create the file `flag` once probing has begun, and go on until it is deleted."""
    processes = [psutil.Process(pid) for pid in pids]

    def clocks():
        return [time.perf_counter(), *(sum(process.cpu_times()[:2]) for process in processes)]

    probes = []
    with Client("bench", url) as client:
        while not probes or flag.exists():
            before = clocks()
            client.submit("probe", 1).result(TIMEOUT)
            probes.append(Probe(*(after - start for after, start in zip(clocks(), before, strict=True))))
            if len(probes) == 1:
                flag.touch()
            time.sleep(0.02)
    return probes


class ProbedMesh(ExitStack):
    """A running mesh that records a `Phase` for each `probing` block."""

    def __init__(self, scale):
        super().__init__()
        self.scale = scale
        self.phases = []

    def size(self, full):
        return max(2, round(full * self.scale))

    def start(self, workflows, working=(), idle=()):
        """Roles are named after their handlers. An `idle` one has no worker, so its tasks stay ready."""
        roles = {role: {"handler": f"handlers:{role}"} for role in (*working, *idle)}
        roles["probe"] = {"handler": "handlers:echo"}
        mesh = {"roles": roles, "workflows": {"probe": {"steps": {"s": {"role": "probe"}}}, **workflows}}
        self.cluster = self.enter_context(cluster_of(mesh))
        self.client = self.cluster.client
        self._leader = self.cluster.up("probe", *working)["orchestrator"]
        self._prober = self.enter_context(ProcessPoolExecutor(1, get_context("spawn")))

    def replace_leader(self):
        """The new leader has no run in memory."""
        self._leader.stop()
        self._leader = self.cluster.orchestrator()
        until(lambda: self._leader.events("leading"))

    @contextmanager
    def probing(self, name):
        cluster = self.cluster
        flag = self.cluster.folder / "probing"
        probes = self._prober.submit(_probe, cluster.store.url, [self._leader.pid, cluster.store.pid], flag)
        self.wait(lambda: flag.exists() or probes.done())
        epoch = self._epoch()
        began = time.perf_counter()
        try:
            yield
        finally:
            flag.unlink(missing_ok=True)
        seconds = time.perf_counter() - began
        self.phases.append(Phase(name, seconds, probes.result(), self._epoch() - epoch))
        print(*self.phases[-1].row, sep=" | ", file=sys.stderr)

    def _epoch(self):
        return int(self.cluster.redis.hget(self.cluster.keys.leader, "epoch"))

    def wait(self, condition):
        ends_at = time.monotonic() + TIMEOUT
        while not condition():
            if time.monotonic() > ends_at:
                raise TimeoutError(f"waited for {TIMEOUT} s")
            time.sleep(0.05)

    def wait_for_tasks(self, role, count):
        self.wait(lambda: self.cluster.redis.hlen(self.cluster.keys.tickets + role) == count)

    def expect(self, run, status):
        self.wait(lambda: run.status().ended)
        if run.status() != status:
            raise SystemExit(f"run {run.id} should have {status}, and has {run.status()}: {run.info().error}")
        return run
