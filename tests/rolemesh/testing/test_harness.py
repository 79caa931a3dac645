"""The harness leaves nothing behind, and says what is wrong with a test's request."""

import sys
import threading

import psutil
import pytest

from rolemesh import NotFound
from rolemesh.testing import Harness
from rolemesh_protocol.errors import InvalidMesh
from tests.support.cluster import write_project
from tests.support.processes import alive, until

MESH = """
    name: tested
    roles:
      greeter: {handler: "greetings:greet", backoff: 1h}
    workflows:
      greet:
        steps:
          only: {role: greeter}
"""


def project(folder, body="return 'hello'"):
    return write_project(folder, MESH, greetings=f"def greet(name, ctx):\n    {body}\n")


def test_two_projects_with_modules_of_one_name_do_not_mix_and_nothing_is_left(tmp_path):
    threads, children, path = set(threading.enumerate()), set(psutil.Process().children()), list(sys.path)
    for word in ("hello", "bonjour"):
        with Harness(project(tmp_path / word, f"return {word!r}")) as mesh:
            assert mesh.run("greet") == {"only": word}
        assert not (tmp_path / word / ".rolemesh").exists()
    until(lambda: set(threading.enumerate()) <= threads)
    assert not alive(*set(psutil.Process().children()) - children)
    assert sys.path == path


def test_a_stand_in_is_retried_at_once_on_a_store_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("ROLEMESH_REDIS_URL", "not a URL")
    with Harness(project(tmp_path), handlers={"greeter": lambda _, ctx: 1 / (ctx.attempt - 1)}) as mesh:
        assert mesh.call("greeter").output == 1
        with pytest.raises(NotFound, match="It has: greeter"):
            mesh.call("nobody")
        with pytest.raises(NotFound, match=r"It has: greet$"):
            mesh.run("nothing")


def test_a_stand_in_for_no_role_is_refused(tmp_path):
    with pytest.raises(NotFound, match="no role 'nobody'"):
        Harness(project(tmp_path), handlers={"nobody": print})


def test_a_handler_that_will_not_load_stops_the_store_again(tmp_path):
    children = set(psutil.Process().children())
    with pytest.raises(InvalidMesh, match=r"greetings\.py:2: SyntaxError"), Harness(project(tmp_path, "return (")):
        pass
    assert not alive(*set(psutil.Process().children()) - children)
