"""These tests read the demand from a real orchestrator and store, as KEDA does. Each role shows one case."""

import threading
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

from rolemesh_agents.roles.loaded import LoadedRole
from rolemesh_agents.roles.overrides import Overrides
from rolemesh_agents.worker.worker import Worker
from rolemesh_broker.process.mesh_file import read_mesh
from rolemesh_broker.process.settings import Settings
from rolemesh_broker.store.connection import Connection
from rolemesh_orchestrator.service.dispatch import demand
from rolemesh_orchestrator.service.orchestrator import Orchestrator
from tests.support.cluster import Cluster, write_project
from tests.support.processes import until

MESH = """
name: scaling
limits:
  three: {concurrency: 3}
  two: {concurrency: 2}
  one: {concurrency: 1}
  daily: {requests_per_day: 1}
tools:
  scarce: {handler: "scaling:scarce", effect: read, limits: [one], timeout: 5m}
roles:
  unstaffed: {handler: "scaling:hold"}
  flooded: {handler: "scaling:hold"}
  cached: {handler: "scaling:hold"}
  paused: {handler: "scaling:hold"}
  full: {handler: "scaling:hold", concurrency: 1, limits: [three]}
  roomy: {handler: "scaling:hold", concurrency: 5, limits: [two]}
  spent: {handler: "scaling:fine", limits: [daily]}
  broken: {handler: "scaling:broken", concurrency: 1, retries: 100, breaker: {failures: 1}}
  throttled: {handler: "scaling:caller", concurrency: 2, tools: [scarce], timeout: 2s, retries: 100, breaker: false}
workflows:
  cached: {steps: {step: {role: cached, cache: 1h}}}
"""
ROLES = """
import asyncio, time
from rolemesh import Context

async def hold(job): await asyncio.sleep(600)
async def fine(job): return job
async def broken(job): raise OSError("down")
async def caller(job, ctx: Context): return await ctx.tool("scarce")
async def scarce() -> None:
    "It keeps the only slot."
    await asyncio.sleep(600)
"""
STAFFED = ("full", "roomy", "spent", "broken", "throttled")
ALL = ("unstaffed", "flooded", "cached", "paused", *STAFFED)


class Latest:
    snapshot = None

    def committed(self, batch):
        self.snapshot = batch.snapshot or self.snapshot

    def term_ended(self):
        self.snapshot = None


class Faulty(Latest):
    def committed(self, batch):
        if batch.snapshot:
            raise RuntimeError("a fault in an observer")


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    flows = "".join(f"  {role}: {{steps: {{step: {{role: {role}}}}}}}\n" for role in ALL if role != "cached")
    file = write_project(tmp_path_factory.mktemp("scaling"), MESH + flows, scaling=ROLES)
    with ExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).setattr(demand, "MAX_STORED_DEMAND", 25)
        cluster, document, workers = stack.enter_context(Cluster(file)), read_mesh(file), {}
        settings = Settings.load(redis_url=cluster.store.url)

        def run(target, stop):
            (thread := threading.Thread(target=target, daemon=True)).start()
            stack.callback(thread.join)
            stack.callback(stop)

        for role in STAFFED:
            connection = stack.enter_context(closing(Connection(cluster.store.url, "scaling")))
            worker = workers[role] = Worker(
                LoadedRole(document, file, role, Overrides()), settings, connection, recycles=False
            )
            worker.open()
            run(worker.run, lambda worker=worker: worker.drain(0))
        direct = SimpleNamespace(publish=lambda sent: [workers[each.role].deliver(each.envelope) for each in sent])
        orchestrator, latest = Orchestrator(document.mesh, settings, direct), Latest()
        orchestrator.observers += (Faulty(), latest)
        run(orchestrator.run, orchestrator.stop)
        cluster.client.pause("paused")
        runs = {role: cluster.client.submit_many(role, list(range(30 if role == "flooded" else 10))) for role in ALL}
        yield SimpleNamespace(cluster=cluster, latest=latest, runs=runs)


def settles(mesh, role, **expected):
    def reached():
        load = mesh.latest.snapshot and mesh.latest.snapshot.roles[role]
        return load and all(getattr(load, name) == value for name, value in expected.items()) and load

    return until(reached)


def stored(mesh, role):
    return mesh.cluster.redis.scard(f"scaling:demand:{role}")


@pytest.mark.parametrize(
    ("role", "backlog", "running", "wanted"),
    [
        ("unstaffed", 10, 0, 10),
        ("cached", 10, 0, 10),
        ("paused", 10, 0, 0),
        ("full", 9, 1, 3),
        ("roomy", 8, 2, 2),
        ("spent", 9, 0, 0),
    ],
)
def test_demand_is_what_more_workers_could_run(mesh, role, backlog, running, wanted):
    assert settles(mesh, role, backlog=backlog, running=running, demand=wanted).oldest_wait >= 0
    assert stored(mesh, role) == wanted


def test_tasks_that_a_limit_holds_are_counted_under_it(mesh):
    settles(mesh, "roomy", backlog=8, running=2)
    assert until(lambda: mesh.latest.snapshot.waiting.get("two")) == 8
    assert mesh.latest.snapshot.totals.limits["two"]["concurrency"] == 2


def test_an_open_breaker_keeps_one_worker_for_its_probes(mesh):
    assert settles(mesh, "broken", breaker_open=True, demand=1).backlog > 1


def test_a_backlog_behind_tasks_that_step_aside_for_a_limit_is_no_demand(mesh):
    assert settles(mesh, "throttled", demand=1).backlog > 1


def test_the_stored_demand_is_capped_follows_the_work_down_and_goes_with_it(mesh):
    settles(mesh, "flooded", demand=30)
    assert stored(mesh, "flooded") == 25
    for run in mesh.runs["flooded"][4:]:
        run.cancel()
    settles(mesh, "flooded", demand=4)
    assert stored(mesh, "flooded") == 4
    for run in mesh.runs["flooded"][:4]:
        run.cancel()
    assert not mesh.cluster.redis.exists("scaling:demand:flooded")
