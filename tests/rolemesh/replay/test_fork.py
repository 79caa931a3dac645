import json
import os
import pty
import subprocess

import pytest
from typer.testing import CliRunner

from rolemesh import Conflict, InvalidInput, NotFound
from rolemesh.cli.app import build
from rolemesh.testing import Harness, assert_replays
from tests.rolemesh.replay.sample_project import project
from tests.support.cluster import ROLEMESH, Cluster, clean_environment, write_project
from tests.support.processes import until


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("sample")


@pytest.fixture(scope="module")
def mesh(folder):
    with Harness(project(folder)) as harness:
        yield harness


@pytest.fixture
def run(mesh):
    run = mesh.client.submit("chain", {"a": "x", "b": "y"})
    assert run.result(60) == "X-Y"
    return run


def stamps(folder):
    return (folder / "acts").read_text().count("stamp")


def test_a_fork_reuses_what_is_upstream(run, folder):
    before = stamps(folder)
    assert run.fork("joined", input={"a": "unused", "b": "new"}).result(60) == "X-NEW"
    assert run.fork("last", step_input="other").result(60) == "OTHER"
    assert (stamps(folder), run.result()) == (before, "X-Y")


def test_a_write_is_repeated_only_on_request_even_by_a_fork_of_a_fork(run, folder):
    before = stamps(folder)
    for _ in range(3):
        with pytest.raises(Conflict, match="mark: stamp"):
            run.fork("first")
        run = run.fork("last")
        run.result(60)
    assert stamps(folder) == before
    assert run.fork("first", repeat_writes=True).result(60) == "X-Y"
    assert stamps(folder) == before + 1


def test_mistakes_are_named(run):
    with pytest.raises(NotFound, match="last"):
        run.fork("lsat")
    with pytest.raises(InvalidInput, match="only a plain role step"):
        run.fork("joined", step_input=1)


def test_the_commands_fork_export_and_compare(mesh, run, folder, tmp_path, monkeypatch):
    def cli(*words):
        return CliRunner().invoke(build(), list(map(str, words)), env=env, catch_exceptions=False).stdout

    env = {"ROLEMESH_REDIS_URL": mesh.redis_url}
    monkeypatch.chdir(folder)
    fork = ["runs", "fork", run.id, "--from", "mark", "--step-input", '"w"']
    with pytest.raises(Conflict, match=r'mark: stamp {"text":"X"}\. Give --yes'):
        cli(*fork)

    ours, theirs = pty.openpty()
    os.write(ours, b"y\n")
    asked = subprocess.run(
        [*ROLEMESH, *fork], cwd=folder, env=clean_environment(**env), stdin=theirs, capture_output=True, text=True
    )
    os.close(ours)
    os.close(theirs)
    assert "Go ahead?" in asked.stderr
    forked = mesh.client.get(asked.stdout.strip())
    assert forked.result(60) == "W-Y"

    cli("runs", "export", forked.id, "--output", tmp_path / "fork.json")
    assert json.loads((tmp_path / "fork.json").read_text())["summary"]["output"] == "W-Y"
    assert assert_replays(tmp_path / "fork.json", folder / "mesh.yaml").output == "W-Y"
    compared = cli("runs", "diff", run.id, tmp_path / "fork.json")
    verdicts = dict(line.split()[:2] for line in compared.split("\n\n")[0].splitlines()[1:])
    assert verdicts == {"first": "same", **dict.fromkeys(["mark", "joined", "last", "(run)"], "differs")}


def test_a_fork_takes_todays_workflow_on_request_and_retention_leaves_nothing_of_it(tmp_path):
    text = """
        name: forks
        retention: 1h
        workflows:
          inner: {steps: {s: {value: 1}}}
          w:
            steps:
              a: {workflow: inner}
              b: {value: "{{ steps.a.output.s + 1 }}"}
    """
    file = write_project(tmp_path, text)
    with Cluster(file, env={"ROLEMESH_LEASE": "2s"}) as cluster:
        leader, run = cluster.spawn("orchestrator"), cluster.client.submit("w", {})
        assert run.result(60) == {"b": 2}
        leader.stop()
        write_project(tmp_path, text.replace("+ 1", "+ 10"))
        forks = [run.fork("b"), run.fork("b", current=True)]
        leader = cluster.spawn("orchestrator")
        assert [fork.result(60) for fork in forks] == [{"b": 2}, {"b": 11}]
        leader.stop()

        def traces():
            stored = ((key, cluster.redis.type(key)) for key in cluster.redis.scan_iter())
            names = (
                name
                for key, kind in stored
                for name in [key, *(cluster.redis.zrange(key, 0, -1) if kind == b"zset" else [])]
            )
            return [name for name in names if any(each.id.encode() in name for each in (run, *forks))]

        assert traces()
        write_project(tmp_path, text.replace("1h", "1s"))
        cluster.spawn("orchestrator")
        until(lambda: not traces())
