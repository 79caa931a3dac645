"""Tools on a real MCP server, over stdio and over HTTP."""

import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from tests.support.live_mesh import calling, live_mesh, questions, told
from tests.support.processes import alive, until
from tests.support.provider import call

COMMAND = [sys.executable, str(Path(__file__).with_name("mcp_server.py"))]
VARIABLES = {
    "SHELF": "top",
    "SHELF_FOLDER": "/srv/library/shelves",
    "SHELF_TOKEN": "${SERVED_SHELF}",
    "SHELF_DATABASE": "postgresql://reader:sample-password-of-the-shelf@localhost/shelves",
}
MESH = """
    name: served
    models:
      main: {model: main, base_url: URL, api_key_env: SERVED_MODEL_KEY}
    mcp_servers:
      sample: SERVER
      missing: {command: [./no-such-program]}
    tools:
      sum: {mcp: sample, name: add, effect: read}
      fail: {mcp: sample, effect: read}
      fault: {mcp: sample, effect: read}
      huge: {mcp: sample, effect: read}
      environment: {mcp: sample, effect: read}
      pid: {mcp: sample, approval: none}
      die: {mcp: sample, approval: none}
      misdescribed: {mcp: sample, effect: read}
      absent: {mcp: sample}
      nowhere: {mcp: missing}
    roles:
      agent: {model: main, prompt: Work., tools: [sum, fail]}
      user:
        handler: "roles:use"
        retries: 0
        tools: [fault, huge, environment, pid, die, misdescribed, absent, nowhere]
"""


async def use(name, ctx):
    return await ctx.tool(name)


class HttpServer:
    """The port stays ours from one process to the next."""

    def __init__(self, resources):
        self._resources = resources
        self._socket = resources.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}/mcp"
        self.start()

    def start(self):
        descriptor = self._socket.fileno()
        process = self._resources.enter_context(subprocess.Popen([*COMMAND, str(descriptor)], pass_fds=[descriptor]))
        self._resources.callback(process.kill)


@pytest.fixture(scope="module", params=["stdio", "http"])
def mesh(request, tmp_path_factory):
    with ExitStack() as resources:
        patch = resources.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("SERVED_MODEL_KEY", "sample-key-of-the-worker")
        patch.setenv("SERVED_SHELF", "sample-token-of-the-shelf")
        http = HttpServer(resources) if request.param == "http" else None
        server = {"url": http.url} if http else {"command": COMMAND, "env": VARIABLES}
        written = MESH.replace("SERVER", str(server))
        mesh = resources.enter_context(live_mesh(tmp_path_factory.mktemp("mcp"), written, handlers={"user": use}))
        mesh.http = http
        yield mesh


def test_a_model_gets_only_listed_tools_on_valid_arguments(mesh):
    made = call("sum", {"a": 2, "b": 3}), call("sum", {"a": "two"}), call("fail"), call("unlisted")
    requests = mesh.script(calling(*made))
    assert mesh.call("agent", "Go.").output == "Done."
    offered = [tool["function"] for tool in requests[0].body["tools"]]
    assert [tool["name"] for tool in offered] == ["sum", "fail"]
    assert (offered[0]["description"], offered[0]["parameters"]["required"]) == ("Add two numbers.", ["a", "b"])
    total, invalid, failed, unlisted = told(requests[1])
    assert "\n5\n" in total
    assert "the arguments for sum are not valid" in invalid
    assert "the shelf is empty" in failed
    assert "no such tool" in unlisted


def test_a_tool_whose_schema_is_not_valid_is_left_to_its_server_to_check(mesh):
    assert mesh.call("user", "misdescribed").output == "top"


def test_what_is_missing_is_named(mesh):
    assert "MCP server sample has no tool absent" in mesh.failure("user", "absent").message
    assert "MCP server missing (./no-such-program)" in mesh.failure("user", "nowhere").message


def test_an_error_of_the_server_leaves_it_running_for_other_calls(mesh):
    before = mesh.call("user", "pid").output
    assert "the database is down" in mesh.failure("user", "fault").message
    assert mesh.call("user", "pid").output == before


def test_a_result_is_held_to_the_size_of_a_payload(mesh):
    assert mesh.failure("user", "huge").code == "tool_error"


@pytest.mark.parametrize("mesh", ["stdio"], indirect=True)
def test_a_command_gets_its_own_variables_and_no_secret_of_the_worker(mesh):
    environment = mesh.call("user", "environment").output
    assert environment["SHELF"] == "top"
    assert "SERVED_MODEL_KEY" not in environment


@pytest.mark.parametrize("mesh", ["stdio"], indirect=True)
def test_the_secrets_that_a_command_was_given_are_kept_out_of_its_results(mesh):
    environment = mesh.call("user", "environment").output
    assert environment["SHELF_TOKEN"] == "[secret]"
    assert environment["SHELF_DATABASE"] == "postgresql://reader:[secret]@localhost/shelves"
    assert environment["SHELF_FOLDER"] == VARIABLES["SHELF_FOLDER"]


def test_a_write_that_the_server_died_in_waits_for_a_person_and_the_server_comes_back(mesh):
    before = mesh.call("user", "pid").output
    run = mesh.start("user", "die")
    [question] = questions(mesh.client, run)
    assert (question.kind, question.tool) == ("outcome_unknown", "die")
    if mesh.http:
        mesh.http.start()
    mesh.client.answer(question.id, "It did act.")
    assert run.result(60)["output"] == "It did act."
    assert mesh.call("user", "pid").output != before


def test_a_server_that_died_between_calls_troubles_nobody(mesh):
    server = psutil.Process(mesh.call("user", "pid").output)
    server.kill()
    until(lambda: not alive(server))
    if mesh.http:
        mesh.http.start()
    assert mesh.call("user", "pid").output != server.pid
