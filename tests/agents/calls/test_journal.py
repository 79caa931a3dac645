"""Journalled calls across real processes: kill -9, restarts, isolation, and what the store and logs may hold."""

import asyncio
import json

import pytest

from tests.support.cluster import Cluster, write_project
from tests.support.live_mesh import by_turn, calling, questions, told
from tests.support.processes import until
from tests.support.provider import Provider, call, calls, error

KEY = "sample-key-0123456789abcdef"
MESH = """
    name: journalled
    models:
      main: {model: main, base_url: "${MODEL_URL:-http://127.0.0.1/v1}", api_key_env: MODEL_PASS}
    tools:
      act: {handler: "work:act", approval: none}
      gated: {handler: "work:act"}
      stall: {handler: "work:stall", approval: none}
      stall_safely: {handler: "work:stall", approval: none, effect: idempotent}
      echo: {handler: "work:echo", effect: read}
    roles:
      agent: {model: main, prompt: Work., tools: [act, gated, stall, stall_safely, echo], backoff: 0.01s}
      doubler: {handler: "work:double"}
      waiting: {handler: "work:waiting", tools: [act, gated], delegates: [doubler]}
      blocking: {handler: "work:blocking", tools: [act, gated], delegates: [doubler]}
      isolated: {handler: "work:blocking", tools: [act, gated], delegates: [doubler], isolation: process}
    workflows:
""" + "".join(
    f"      {role}: {{steps: {{only: {{role: {role}}}}}}}\n" for role in ("agent", "waiting", "blocking", "isolated")
)
WORK = """
    import asyncio, json, os, sys, time

    def note(ctx, what):
        with open(f"{ctx.run_id}.notes", "a+") as file:
            print(json.dumps(what), file=file)
            file.seek(0)
            return len(file.readlines())

    def act(what: str, ctx):
        note(ctx, what)
        return what

    def stall(ctx):
        if note(ctx, ctx.idempotency_key) == 1:
            time.sleep(100)

    def echo(failing: bool):
        if failing:
            raise ValueError(os.environ["MODEL_PASS"])
        return {"key": os.environ["MODEL_PASS"]}

    def double(number: int):
        return {"twice": number * 2, "loaded": sorted({"pydantic_ai", "mcp", "genai_prices"} & set(sys.modules))}

    async def waiting(_, ctx):
        await ctx.tool("act", what=f"{ctx.now()} {ctx.uuid()}")
        await ctx.checkpoint("once", lambda: note(ctx, "checkpoint"))
        said, doubled = await ctx.ask("main", "Hello?"), await ctx.delegate("doubler", 21)
        return [said, doubled, await ctx.tool("gated", what="gated")]

    def blocking(_, ctx):
        asyncio.run(ctx.tool("act", what=f"{ctx.now()} {ctx.uuid()}"))
        asyncio.run(ctx.checkpoint("once", lambda: note(ctx, "checkpoint")))
        said, doubled = asyncio.run(ctx.ask("main", "Hello?")), asyncio.run(ctx.delegate("doubler", 21))
        return [said, doubled, asyncio.run(ctx.tool("gated", what="gated"))]
"""


class Mesh(Cluster):
    def script(self, script):
        self.provider.script, self.provider.requests = script, []
        return self.provider.requests

    def notes(self, run):
        file = self.folder / f"{run.id}.notes"
        return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []

    def restart(self, *names):
        """kill -9, and a new process."""
        for name in names:
            self.running[name].kill()
        for name in names:
            self.running[name] = self.spawn(name) if name == "orchestrator" else self.spawn("worker", name)
        for name in names:
            self.running[name].ready()


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    mesh_file = write_project(tmp_path_factory.mktemp("journalled"), MESH, work=WORK)
    with (
        Provider() as provider,
        Mesh(mesh_file, env={"MODEL_URL": provider.url, "MODEL_PASS": KEY, "ROLEMESH_LEASE": "2s"}) as cluster,
    ):
        cluster.provider, cluster.running = provider, cluster.up()
        yield cluster


@pytest.mark.parametrize("role", ["waiting", "blocking", "isolated"])
def test_every_call_of_ctx_is_made_once_over_two_waits(mesh, role):
    requests = mesh.script(lambda _: "Hello.")
    run = mesh.client.submit(role)
    mesh.client.approve(questions(mesh.client, run)[0].id)
    # `loaded` shows that a plain handler's worker imports no library for models or MCP.
    assert run.result(60) == {"only": ["Hello.", {"twice": 42, "loaded": []}, "gated"]}
    assert (mesh.notes(run)[1:], len(requests)) == (["checkpoint", "gated"], 1)


def test_after_kill_9_in_the_fifth_turn_four_are_not_paid_for_or_acted_on_again(mesh):
    signature = {"google": {"thought_signature": "c2lnbmVk+/=="}}

    async def script(request):
        if len(requests) == 5:
            await asyncio.Event().wait()
        made = call("act", {"what": str(request.turn)}, extra_content=signature)
        return calls(made, usage=(10, 10)) if request.turn < 5 else "Done."

    requests = mesh.script(script)
    run = mesh.client.submit("agent", "Go.")
    until(lambda: len(requests) == 5)
    mesh.restart("agent")
    assert run.result(60) == {"only": "Done."}
    assert ([request.turn for request in requests], mesh.notes(run)) == ([0, 1, 2, 3, 4, 4, 5], list("01234"))
    assert requests[5].raw == requests[4].raw
    assert requests[5].messages[2]["tool_calls"][0]["extra_content"] == signature
    assert run.info().usage.output_tokens > 4096, "the lost call counts as all that it reserved"


def test_a_conversation_goes_on_from_a_turn_that_a_failover_has_lost(mesh):
    turns = [call("act", {"what": "first"}), call("act", {"what": "second"}), call("gated", {"what": "third"})]
    requests = mesh.script(lambda request: calls(turns[request.turn]) if request.turn < 3 else "Done.")
    run = mesh.client.submit("agent", "Go.")
    [approval] = questions(mesh.client, run)
    (journal,) = mesh.redis.smembers(mesh.keys.journals + run.id)
    second_turn = [entry for entry in run.journal("only") if entry.kind == "model"][1]
    assert mesh.redis.hdel(mesh.keys.journal + journal.decode(), second_turn.number)
    mesh.restart("agent")
    mesh.client.approve(approval.id)
    assert run.result(60) == {"only": "Done."}
    assert [request.turn for request in requests] == [0, 1, 2, 1, 2, 3]
    assert mesh.notes(run) == ["first", "second", "third"]


def test_a_running_attempt_writes_the_entries_that_a_failover_has_lost_again(mesh):
    turns = [call("act", {"what": "first"}), call("gated", {"what": "second"})]
    lost = []

    def answer(request):
        if request.turn == 1:
            (journal,) = mesh.redis.smembers(mesh.keys.journals + "failed-over")
            lost.append(mesh.redis.hdel(mesh.keys.journal + journal.decode(), 1, 2))
        return calls(turns[request.turn]) if request.turn < 2 else "Done."

    requests = mesh.script(answer)
    run = mesh.client.submit("agent", "Go.", id="failed-over")
    [approval] = questions(mesh.client, run)
    mesh.client.approve(approval.id)
    assert run.result(60) == {"only": "Done."}
    assert (lost, [request.turn for request in requests]) == ([2], [0, 1, 2])
    assert mesh.notes(run) == ["first", "second"]


def test_after_kill_9_inside_a_tool_only_an_idempotent_one_runs_again(mesh):
    mesh.script(lambda request: calling(call(request.messages[1]["content"]))(request))
    safe, unsafe = mesh.client.submit_many("agent", ["stall_safely", "stall"])
    until(lambda: mesh.notes(safe) and mesh.notes(unsafe))
    mesh.restart("agent")
    assert safe.result(60) == {"only": "Done."}
    first, second = mesh.notes(safe)
    assert first == second
    [question] = questions(mesh.client, unsafe)
    assert (question.kind, len(mesh.notes(unsafe))) == ("outcome_unknown", 1)
    mesh.client.approve(question.id)
    assert (unsafe.result(60), len(mesh.notes(unsafe))) == ({"only": "Done."}, 2)


@pytest.mark.slow
def test_three_gated_calls_are_decided_in_any_order_across_a_restart(mesh):
    requests = mesh.script(calling(*(call("gated", {"what": what}) for what in ("first", "second", "third"))))
    run = mesh.client.submit("agent", "Go.")
    shown = {question.arguments["what"]: question.id for question in questions(mesh.client, run, 3)}
    mesh.client.approve(shown["third"])
    mesh.client.reject(shown["first"], note="too much")
    # A kill in the middle of the third call would be the case of the test above.
    until(lambda: run.status() == "waiting" and not mesh.role("agent").running)
    mesh.restart("agent", "orchestrator")
    mesh.client.approve(shown["second"])
    assert run.result(60) == {"only": "Done."}
    assert (sorted(mesh.notes(run)), len(requests)) == (["second", "third"], 2)
    assert "too much" in told(requests[1])[0]


def test_a_key_that_a_provider_or_a_tool_echoes_is_kept_nowhere(mesh):
    echoing = calls(call("echo", {"failing": False}), call("echo", {"failing": True}), content=f"Your key is {KEY}")
    requests = mesh.script(by_turn(echoing, error(401, f"Bad key: {KEY}")))
    assert "Bad key" in mesh.client.submit("agent", "Go.").wait(60).error.message
    assert requests[0].headers["authorization"] == f"Bearer {KEY}"
    written = [file.read_bytes() for file in mesh.folder.rglob("*") if file.is_file()]
    assert any(b"Your key is" in data for data in written), "the store's append-only file is among them"
    assert not any(KEY.encode() in data for data in written)


def test_a_worker_without_its_key_names_the_variable(mesh):
    worker = mesh.spawn("worker", "agent", MODEL_PASS="")
    assert until(lambda: worker.status) == 2
    assert "model 'main' has no key. Set MODEL_PASS" in worker.log.read_text()
