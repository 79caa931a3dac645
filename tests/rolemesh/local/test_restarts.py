"""The supervisor restarts processes that exit, and gives up on those that cannot start."""

import os
import signal

import psutil
import pytest
import redis

from rolemesh.local.logs import ROTATE_BYTES
from rolemesh_protocol.errors import InvalidMesh
from tests.rolemesh.local.stacks import attached, events
from tests.support.processes import alive, process_tree, until


def pid_after_starts(project, count):
    """The pid of the writer, once it has been ready that many times."""
    return until(lambda: events(project, "writer", "ready")[count - 1 :])[0]["pid"]


def test_a_killed_worker_is_replaced_and_its_children_are_ended(project):
    with attached(project, writer="parent") as stack:
        processes = process_tree(pid_after_starts(project, 1))
        assert len(processes) == 2
        processes[0].kill()
        replacement = pid_after_starts(project, 2)
        until(lambda: stack.pids().get("writer") == replacement)
        until(lambda: not alive(*processes))
        stack.check()


def test_a_killed_store_comes_back_with_its_data(project):
    with attached(project, writer="plain") as stack:
        redis.from_url(stack.url).set("kept", "yes")
        before = stack.pids()
        os.kill(before["store"], signal.SIGKILL)
        until(lambda: stack.pids().get("store") not in (None, before["store"]))
        assert redis.from_url(stack.url).get("kept") == b"yes"
        assert stack.pids()["writer"] == before["writer"]


def test_a_mistake_reaches_only_those_who_need_the_process_and_a_later_command_tries_again(project, monkeypatch):
    with attached(project) as bystander, attached(project, writer="mistaken") as stack:
        with pytest.raises(InvalidMesh) as raised:
            until(stack.check)
        assert str(raised.value) == "mesh.yaml:3: no module 'rols'\n\nDid you mean 'roles'?"
        bystander.check()
        monkeypatch.setenv("FIXED", "yes")
        with attached(project, writer="mistaken") as later:
            until(lambda: events(project, "writer", "ready"))
            later.check()
            assert len(events(project, "writer", "starting")) == 2


def test_a_process_that_never_gets_ready_is_given_up_on(project):
    with attached(project, orchestrator="crashing") as stack:
        with pytest.raises(InvalidMesh, match=r"(?s)orchestrator failed to start 4 times.*no GPU"):
            until(stack.check)
        assert "orchestrator" not in stack.pids()


def test_a_flood_of_logs_does_not_wait_for_the_supervisor_and_is_rotated(project):
    log = project / ".rolemesh/logs/writer.log"
    with attached(project, writer="plain") as stack:
        writer, supervisor = pid_after_starts(project, 1), psutil.Process(stack.pids()["supervisor"])
        supervisor.suspend()
        try:
            os.kill(writer, signal.SIGUSR2)
            until((project / "flooded").exists)
        finally:
            supervisor.resume()
        until(log.with_name("writer.log.1").exists)
        assert log.stat().st_size < ROTATE_BYTES
        flood = until(lambda: [line for line in stack.follow() if line.text.startswith("xxx")])
        assert len(flood) == 50_000
