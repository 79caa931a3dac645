"""The local stack stops in order and leaves no process, however its commands end."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import redis

from rolemesh_protocol.errors import Unavailable
from tests.rolemesh.local import stacks
from tests.rolemesh.local.stacks import attached, events
from tests.support.processes import alive, process_tree, until


@pytest.fixture
def start_commands(project):
    """Start commands that attach at the same instant, each in its own process group as a shell would."""

    def start(count):
        argv, pipe = [sys.executable, stacks.__file__], subprocess.PIPE
        commands = [
            running.enter_context(subprocess.Popen(argv, stdin=pipe, stdout=pipe, bufsize=0, process_group=0))
            for _ in range(count)
        ]
        for command in commands:
            command.stdout.readline()
        for command in commands:
            command.stdin.write(b"go\n")
        return [(command, json.loads(command.stdout.readline())) for command in commands]

    with ExitStack() as running:
        yield start


def all_processes(project, pids):
    until(lambda: events(project, "writer", "ready") and events(project, "orchestrator", "ready"))
    processes = process_tree(pids["supervisor"])
    until(lambda: "sleep" in [process.name() for process in processes])
    return processes


def test_workers_stop_first_and_by_force_if_need_be_while_a_new_command_waits(project, monkeypatch):
    monkeypatch.setenv("ROLEMESH_DRAIN", "10ms")

    def arrive_during_the_stop():
        until((project / "stops").exists)
        with attached(project) as late:
            return late.joined, alive(*processes)

    with ThreadPoolExecutor() as pool:
        with attached(project, orchestrator="parent", writer="stubborn") as stack:
            processes = all_processes(project, stack.pids())
            arrival = pool.submit(arrive_during_the_stop)
        assert not alive(*processes)
        assert arrival.result() == (False, [])
    assert (project / "stops").read_text() == "worker refused\norchestrator stopped before the store\n"


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGHUP, signal.SIGKILL], ids=lambda s: s.name)
def test_however_the_command_ends_nothing_is_left(project, start_commands, ending):
    [(command, report)] = start_commands(1)
    processes = all_processes(project, report["pids"])
    os.killpg(command.pid, ending)
    until(lambda: not alive(*processes))
    assert (project / "stops").read_text().splitlines() == [
        "worker stopped before the store",
        "orchestrator stopped before the store",
    ]


@pytest.mark.parametrize(("ending", "cause"), [(signal.SIGKILL, "killed"), (signal.SIGTERM, "told to stop")])
def test_the_supervisor_takes_everything_with_it_and_another_can_start(project, ending, cause):
    with attached(project, orchestrator="plain", writer="parent") as stack:
        redis.from_url(stack.url).set("kept", "yes")
        processes = all_processes(project, stack.pids())
        processes[0].send_signal(ending)
        with pytest.raises(Unavailable, match=cause):
            until(stack.check)
        with attached(project) as later:
            assert not later.joined
            assert redis.from_url(later.url).get("kept") == b"yes"
        assert later.pids() == {}
        until(lambda: not alive(*processes))


def test_simultaneous_commands_share_one_stack_that_outlasts_the_one_that_started_it(project, start_commands):
    started = start_commands(5)
    [(founder, first)] = [(command, report) for command, report in started if not report["joined"]]
    assert all((report["url"], report["pids"]) == (first["url"], first["pids"]) for _, report in started)
    processes = all_processes(project, first["pids"])

    os.killpg(founder.pid, signal.SIGINT)
    founder.wait()
    assert alive(*processes) == processes
    assert redis.from_url(first["url"]).ping()

    for command, _ in started:
        command.stdin.close()
    assert [command.wait() for command, _ in started if command is not founder] == [0] * 4
    assert not alive(*processes)
