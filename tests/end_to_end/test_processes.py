"""Each role is a process of its own: how work is shared among them, and what they log."""

import os
from urllib.parse import urlsplit

import pytest

from tests.support.cluster import Cluster, write_project
from tests.support.processes import until

MESH = """
    name: processes
    roles:
      plain: {handler: "roles:plain", retries: 1, backoff: 10ms}
      awaited: {handler: "roles:awaited"}
      slow: {handler: "roles:slow", concurrency: 1}
    workflows:
      both:
        steps:
          first: {role: plain}
          second: {role: awaited}
      slow:
        steps:
          work: {role: slow}
        output: "{{ steps.work.output }}"
"""

ROLES = """
    import asyncio, logging, os, time
    from pathlib import Path

    log = logging.getLogger("mine")

    def plain(order, ctx):
        log.info("from a thread")
        ctx.log.info("from ctx")
        if order.get("leak"):
            log.warning("key %s", os.environ["CRM_API_KEY"])
            raise ConnectionError(f"{os.environ['CRM_API_KEY']} at {os.environ['ROLEMESH_REDIS_URL']}")
        return {"pid": os.getpid(), "echo": order}

    async def awaited(order: dict[str, str | bool]):
        async def inner():
            await asyncio.sleep(0.01)
            log.info("from a subtask")

        log.info("from the loop")
        await asyncio.gather(inner(), asyncio.to_thread(log.info, "from to_thread"))
        return {"pid": os.getpid(), "echo": order}

    def slow(gate):
        while not Path(gate).exists():
            time.sleep(0.01)
        return {"pid": os.getpid(), "at": time.monotonic()}
"""
KEY = "crm-0123456789abcdef"


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    mesh_file = write_project(tmp_path_factory.mktemp("processes"), MESH, roles=ROLES)
    with Cluster(mesh_file, env={"CRM_API_KEY": KEY, "ROLEMESH_LOG_LEVEL": "debug"}) as cluster:
        cluster.started = cluster.up()
        yield cluster


def test_each_role_runs_in_its_own_process(mesh):
    output = mesh.client.submit("both", {}).result(60)
    pids = [output["first"]["pid"], output["second"]["pid"]]
    assert pids == [mesh.started["plain"].pid, mesh.started["awaited"].pid]
    assert len({*pids, mesh.started["orchestrator"].pid, os.getpid()}) == 4


def test_a_second_worker_takes_its_share_while_the_first_is_still_busy(mesh, tmp_path):
    blocked = mesh.client.submit("slow", str(tmp_path / "gate"))
    until(lambda: mesh.role("slow").running)
    waiting = mesh.client.submit_many("slow", [str(tmp_path)] * 6)
    until(lambda: mesh.role("slow").backlog == 6)
    second = mesh.worker("slow")
    assert {run.result(60)["pid"] for run in waiting} == {second.pid}
    assert blocked.status() == "running"
    (tmp_path / "gate").touch()
    assert blocked.result(60)["pid"] == mesh.started["slow"].pid
    assert second.stop() == 0


def test_higher_priority_goes_first_and_equals_keep_their_order(mesh, tmp_path):
    priorities = [1, 5, 9, 0, 5, 9, 5]
    mesh.client.pause("slow")
    runs = [mesh.client.submit("slow", str(tmp_path), priority=priority) for priority in priorities]
    until(lambda: mesh.role("slow").backlog == len(runs))
    mesh.client.unpause("slow")
    assert sorted(range(len(runs)), key=lambda index: runs[index].result(60)["at"]) == [2, 5, 1, 4, 6, 0, 3]


@pytest.mark.parametrize(
    ("role", "step", "said"),
    [
        ("plain", "first", {"from a thread", "from ctx"}),
        ("awaited", "second", {"from the loop", "from a subtask", "from to_thread"}),
    ],
)
def test_log_lines_name_their_own_trace_run_step_role_and_attempt(mesh, role, step, said):
    for run in [run.wait(60) for run in mesh.client.submit_many("both", [{}] * 5)]:

        def lines(run=run):
            return [line for line in mesh.started[role].events() if line.get("run_id") == run.id]

        until(lambda: len(lines()) > len(said))
        assert sorted(line["event"] for line in lines()) == sorted([*said, "attempt succeeded"])
        found = {(line["trace_id"], line["step"], line["role"], line["attempt"]) for line in lines()}
        assert found == {(run.trace_id, step, role, 1)}


def test_logs_are_json_and_hold_no_payload_or_secret(mesh):
    orders = [{"text": "private-words"}, {"text": "private-words", "leak": True}, {"text": ["private-words"]}]
    runs = [run.wait(60) for run in mesh.client.submit_many("both", orders, metadata={"user": "private-words"})]
    assert [run.error and run.error.code for run in runs] == [None, "handler_error", "invalid_input"]
    until(lambda: len(mesh.started["orchestrator"].events("dead letter")) == 2)
    until(lambda: [line["attempt"] for line in mesh.started["plain"].events("attempt failed")] == [1, 2])
    assert mesh.started["plain"].events("key [secret]")
    for process in mesh.started.values():
        text = process.log.read_text()
        assert all(line.startswith("{") for line in text.splitlines())
        for private in ("private-words", KEY, urlsplit(mesh.store.url).password):
            assert private not in text
    assert KEY not in runs[1].error.message
