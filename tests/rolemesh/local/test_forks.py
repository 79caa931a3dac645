"""On Linux, the local stack forks its processes. They behave as if each had been started by itself."""

import sys

import psutil
import pytest

from rolemesh import Client
from rolemesh.local import attach
from tests.support.processes import until

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")]

MESH = """
name: forks
roles:
  a: {handler: "roles:describe"}
  b: {handler: "roles:describe"}
workflows:
  a: {role: a}
  b: {role: b}
"""

ROLES = """
import os, random

def describe(_):
    print("printed")
    return {"pid": os.getpid(), "random": random.random(), "colour": os.getenv("COLOUR"), "cwd": os.getcwd()}
"""


@pytest.fixture
def mesh_file(project, monkeypatch):
    monkeypatch.setenv("ROLEMESH_LEASE", "2s")
    (project / "roles.py").write_text(ROLES)
    (project / "mesh.yaml").write_text(MESH)
    return project / "mesh.yaml"


def describe(stack, role):
    with Client("forks", stack.url) as client:
        return client.submit(role, None).result(60)


def test_forks_have_their_own_command_line_output_and_random_numbers(mesh_file):
    with attach(mesh_file, orchestrator=True, workers={"a": 1, "b": 1}) as stack:
        a, b = describe(stack, "a"), describe(stack, "b")
        first, second = psutil.Process(a["pid"]), psutil.Process(b["pid"])
        assert first.ppid() == second.ppid() != stack.pids()["supervisor"]
        assert "rolemesh worker a --mesh" in " ".join(first.cmdline())
        assert a["random"] != b["random"]
        assert (mesh_file.parent / ".rolemesh/logs/a.1.out").read_text() == "printed\n"
        everything = psutil.Process(stack.pids()["supervisor"]).children(recursive=True)
    assert not [each for each in everything if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]


def test_a_fork_has_the_environment_and_folder_of_the_command_that_asked_for_it(mesh_file, monkeypatch):
    monkeypatch.setenv("COLOUR", "red")
    with attach(mesh_file, orchestrator=True, workers={"a": 1}) as stack:
        monkeypatch.delenv("COLOUR")
        monkeypatch.chdir(mesh_file.parent / ".rolemesh")
        with attach(mesh_file, workers={"b": 1}):
            a, b = describe(stack, "a"), describe(stack, "b")
    assert (a["colour"], a["cwd"]) == ("red", str(mesh_file.parent))
    assert (b["colour"], b["cwd"]) == (None, str(mesh_file.parent / ".rolemesh"))


def test_the_processes_start_again_when_their_fork_server_is_killed(mesh_file):
    with attach(mesh_file, orchestrator=True, workers={"a": 1}) as stack:
        before = psutil.Process(describe(stack, "a")["pid"])
        before.parent().kill()
        until(lambda: stack.pids().get("a.1", before.pid) != before.pid)
        assert describe(stack, "a")["pid"] != before.pid
        assert not before.is_running() or before.status() == psutil.STATUS_ZOMBIE
        stack.check()
