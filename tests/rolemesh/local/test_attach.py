"""Commands start, share and leave the local stack."""

import errno
import os
import socket
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import redis

from rolemesh import Client
from rolemesh.local import attach
from rolemesh.local.programs import mesh_programs
from rolemesh_protocol.errors import Misconfigured, Unavailable
from tests.rolemesh.local.stacks import attached, events
from tests.support.cluster import write_project
from tests.support.processes import alive, process_tree, until


def test_the_store_keeps_its_url_and_data_in_a_private_folder_however_deep(tmp_path):
    project = tmp_path / ("很深的 'folder' " * 8)
    project.mkdir()
    with attach(project / "mesh.yaml") as first:
        redis.from_url(first.url).set("kept", "yes")
        assert set(first.pids()) == {"supervisor", "store"}
        processes = process_tree(first.pids()["supervisor"])
    assert not alive(*processes)
    assert first.pids() == {}
    with attach(project / "mesh.yaml") as second:
        assert (second.url, second.joined) == (first.url, False)
        assert redis.from_url(second.url).get("kept") == b"yes"
    folder = project / ".rolemesh"
    assert folder.stat().st_mode & 0o777 == 0o700
    assert (folder / "stack.json").stat().st_mode & 0o777 == 0o600
    assert (folder / ".gitignore").read_text() == "*\n"


def test_the_store_moves_if_its_port_has_been_taken(project):
    with attached(project) as first:
        redis.from_url(first.url).set("kept", "yes")
    before = urlsplit(first.url)
    with socket.create_server(("127.0.0.1", before.port)), attached(project) as second:
        assert urlsplit(second.url).password != before.password
        assert redis.from_url(second.url).get("kept") == b"yes"


def test_children_get_the_environment_of_the_command_that_asked_for_them(project, monkeypatch):
    monkeypatch.setenv("WHO", "the first command")
    with attached(project):
        for name in [name for name in os.environ if name.startswith(("ROLEMESH_", "WHO"))]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("WHO", "the second command")
        monkeypatch.setenv("ROLEMESH_BROKER_URL", "redis://127.0.0.1:1")
        monkeypatch.setenv("ROLEMESH_REDIS_PASSWORD", "another store's")
        monkeypatch.setenv("API_KEY", "a secret key")
        (project / "elsewhere").mkdir()
        monkeypatch.chdir(project / "elsewhere")
        with attached(project, writer="plain") as stack:
            [ready] = until(lambda: events(project, "writer", "ready"))
            files = [file for file in project.rglob("*") if file.is_file()]
            assert not [file for file in files if b"a secret key" in file.read_bytes()]
    assert ready["cwd"] == str(project / "elsewhere")
    assert ready["env"] == {
        "WHO": "the second command",
        "ROLEMESH_REDIS_URL": stack.url,
        "ROLEMESH_LOG_FORMAT": "json",
        "ROLEMESH_DRAIN": "3s",
        "ROLEMESH_DATABASE_URL": f"sqlite:///{project}/.rolemesh/history.db",
        # An empty variable counts as unset, and hides the value in `.env`.
        "ROLEMESH_BROKER_URL": "",
        "ROLEMESH_REDIS_PASSWORD": "",
    }


def test_the_stack_runs_what_any_command_needs_and_no_more(project):
    with attached(project, one="plain") as first:
        before = first.pids()
        with attached(project, one="plain", two="plain") as second:
            assert (second.joined, second.url) == (True, first.url)
            assert second.pids().items() > before.items()
        until(lambda: first.pids() == before)


def test_a_changed_mesh_file_makes_running_processes_stale(project):
    with attached(project):
        (project / "mesh.yaml").write_text("name: edited\n")
        with attached(project, writer="plain") as fresh:
            (project / "mesh.yaml").write_text("name: edited_again\n")
            with attached(project) as late:
                assert (fresh.stale, late.stale) == (False, True)


def test_follow_gives_only_what_was_written_since_attaching(project):
    with attached(project, early="plain"):
        until(lambda: events(project, "early", "ready"))
        with attached(project, late="plain") as stack:
            until(lambda: events(project, "late", "ready"))
            assert [line.process for line in stack.follow()] == ["late", "late"]
            assert stack.follow() == []


def test_each_mesh_in_a_folder_has_its_own_processes():
    programs = mesh_programs(Path("/app/mesh.yaml"), orchestrator=True, workers={"writer": 2, "idle": 0})
    assert {name: program.argv[1:] for name, program in programs.items()} == {
        "orchestrator": ["-P", "-m", "rolemesh", "orchestrator", "--mesh", "/app/mesh.yaml"],
        "writer.1": ["-P", "-m", "rolemesh", "worker", "writer", "--mesh", "/app/mesh.yaml"],
        "writer.2": ["-P", "-m", "rolemesh", "worker", "writer", "--mesh", "/app/mesh.yaml"],
    }
    other = mesh_programs(Path("/app/other.yaml"), orchestrator=True, workers={"writer": 1})
    assert list(other) == ["other.yaml:orchestrator", "other.yaml:writer.1"]


def test_a_deleted_run_is_in_no_file_of_the_store_once_the_stack_has_stopped(tmp_path):
    mesh_file = write_project(tmp_path, "{name: demo, workflows: {echo: {steps: {s: {value: '{{ input }}'}}}}}")
    with attach(mesh_file, orchestrator=True) as stack, Client("demo", stack.url) as client:
        kept, deleted = client.submit_many("echo", ["to keep", "to erase"])
        assert (kept.result(60), deleted.result(60)) == ({"s": "to keep"}, {"s": "to erase"})
        with redis.from_url(stack.url) as store:
            store.config_set("rdbcompression", "no")  # So that the files can be searched.
        deleted.delete()
    stored = b"".join(file.read_bytes() for file in tmp_path.glob(".rolemesh/store/*/*"))
    assert b"to keep" in stored and b"to erase" not in stored


def test_damaged_data_is_reported_with_its_place(project):
    with attached(project):
        pass
    [data] = project.glob(".rolemesh/store/*/*.incr.aof")
    data.write_text("not a command\n")
    with pytest.raises(Unavailable, match="is damaged at byte 0 of 14"), attached(project):
        pass


def test_a_read_only_folder_suggests_another_store(project, monkeypatch):
    def refuse(*_):  # permissions would not stop root
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(os, "mkdir", refuse)
    with pytest.raises(Misconfigured, match=r"Read-only.*ROLEMESH_REDIS_URL"), attached(project):
        pass


def test_an_unsupported_platform_suggests_another_store(project, monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(Misconfigured, match=r"platform.*ROLEMESH_REDIS_URL"), attached(project):
        pass


def test_attaching_and_supervising_load_no_third_party_package():
    script = (
        "import sys; before = set(sys.modules); import rolemesh.local.supervisor.main;"
        "rolemesh.local.store.valkey.find_binary();"
        "print(*{name.partition('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True)
    packages = set(loaded.split()) - {"__mp_main__"}  # multiprocessing gives the main module this second name.
    assert packages == {"rolemesh", "rolemesh_protocol", "rolemesh_broker"}
