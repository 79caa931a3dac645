"""On Linux, the local stack forks its processes. They behave as if each had been started by itself."""

import os
import signal
import sys

import psutil
import pytest

from rolemesh import Client
from rolemesh.local import attach
from rolemesh.local.programs import mesh_programs, request_for
from rolemesh.local.supervisor import forks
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


def test_a_roles_model_may_be_named_in_the_env_file(mesh_file):
    model = "models:\n  fast: {model: m, base_url: 'http://127.0.0.1:1/v1'}\nroles:\n"
    mesh_file.write_text(MESH.replace("roles:\n", model + "  c: {model: '${WHICH}', prompt: Hi}\n"))
    (mesh_file.parent / ".env").write_text("WHICH=fast\n")
    with attach(mesh_file, orchestrator=True, workers={"a": 1, "c": 1}) as stack:
        log = mesh_file.parent / ".rolemesh/logs/c.1.log"
        until(lambda: stack.check() or (log.exists() and "worker ready" in log.read_text()))
        assert describe(stack, "a")["pid"] == stack.pids()["a.1"]


def test_a_fork_starts_in_a_working_folder_that_was_deleted_and_made_again(mesh_file, monkeypatch):
    folder = mesh_file.parent / "build"
    folder.mkdir()
    monkeypatch.chdir(folder)
    with attach(mesh_file, orchestrator=True, workers={"a": 1}) as stack:
        before = describe(stack, "a")["pid"]
        folder.rmdir()
        folder.mkdir()
        os.kill(before, signal.SIGKILL)
        log = mesh_file.parent / ".rolemesh/logs/a.1.log"
        until(lambda: stack.check() or log.read_text().count("worker ready") == 2)
        assert describe(stack, "a")["cwd"] == str(folder)


@pytest.fixture
def start(mesh_file):
    """This function forks a worker that never ends by itself, because it waits to read its mesh file from a pipe."""
    launcher, started = forks.Launcher(), []
    os.mkfifo(mesh_file.parent / "pipe.yaml")
    programs = mesh_programs(mesh_file.parent / "pipe.yaml", orchestrator=False, workers={"a": 1})

    def start():
        started.append(launcher.start("pipe.yaml:a.1", request_for(mesh_file, programs), "", mesh_file.parent))
        return started[-1]

    yield start
    for group in started:
        group.kill()
    launcher.stop()


def test_a_new_fork_server_starts_once_a_package_has_been_installed(start, monkeypatch, tmp_path):
    packages = tmp_path / "site-packages"
    packages.mkdir()
    os.utime(packages, (0, 0))
    monkeypatch.setattr("site.getsitepackages", lambda: [str(packages)])
    first, second = start(), start()
    (packages / "editable.pth").touch()
    servers = [psutil.Process(each.pid).ppid() for each in (first, second, start())]
    assert servers[0] == servers[1] != servers[2]
    assert first.poll() is None


REFUSE_FORKS = """
import errno, os, sys

def refuse(event, _):
    if event == "os.fork" and os.path.exists(os.path.dirname(__file__) + "/full"):
        raise OSError(errno.EAGAIN, "too many processes")

sys.addaudithook(refuse)
"""


def test_a_fork_that_the_system_refuses_leaves_the_other_processes_running(start, monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(REFUSE_FORKS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    first = start()
    (tmp_path / "full").touch()
    with pytest.raises(OSError, match="too many processes"):
        start()
    assert first.poll() is None
