"""Text that a guard has not passed is in no event: not in a stream, not in the history, and not in a webhook."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest

from rolemesh.server.listener import listen, url_of
from rolemesh.server.main import ApiServer
from rolemesh.testing import Harness, ScriptedModel
from rolemesh_protocol.mesh.definition import Definition
from rolemesh_protocol.mesh.guarded_text import WITHHELD, GuardedText, guards_of
from rolemesh_protocol.mesh.model import Mesh
from tests.rolemesh.server.api.served_api import TOKENS, at, caller
from tests.rolemesh.server.api.test_api import events
from tests.support.cluster import Cluster, write_project
from tests.support.processes import until
from tests.support.webhook_receiver import SECRET, WebhookReceiver

CARD = "4111-1111"
MESH = """
name: guarded
models:
  small: {provider: openai-compatible, model: scripted, base_url: "http://127.0.0.1:9/v1"}
roles:
  writer: {model: small, prompt: Write., retries: 0, guards: &output {output: [{handler: roles:judge}]}}
  asker: {handler: roles:ask, retries: 0, guards: *output}
  quoter: {handler: roles:quote, retries: 0, guards: *output}
  quitter: {handler: roles:give_up, guards: *output}
  boss: {handler: roles:pass_on, delegates: [middle], retries: 0, guards: *output}
  middle: {handler: roles:pass_down, delegates: [plain], retries: 0}
  caller: {handler: roles:call_writer, delegates: [writer], retries: 0}
  judged: {model: small, prompt: Write., retries: 0, guards: {output: [{role: judge}]}}
  gated: {model: small, prompt: Write., retries: 0, guards: {input: [{role: judge}]}}
  judge: {handler: roles:judge_by_model, retries: 0}
  wary: {model: small, prompt: Write., guards: {input: [injection]}}
  plain: {model: small, prompt: Write.}
  failing: {handler: roles:quote, retries: 0}
workflows:
  parent: {steps: {do: {workflow: writer}}}
  each: {steps: {do: {role: writer, for_each: ["{{ input }}"]}}}
  vote: {steps: {do: {vote: {roles: [writer, wary], quorum: 1}}}}
  retry: {steps: {do: {role: writer, on_error: human}}}
  mixed: {steps: {first: {role: writer}, then: {role: failing, input: open, needs: [first]}}}
""" + "".join(
    f'  {role}: {{steps: {{do: {{role: {role}}}}}, output: "{{{{ steps.do.output }}}}"}}\n'
    for role in ("writer", "asker", "quoter", "quitter", "boss", "caller", "judged", "gated", "wary", "plain")
)
WEBHOOKS = """
webhooks:
  ops: {url: "${OPS_URL}", secret_env: HOOK_SECRET, events: &all [approval, dead_letter, run_ended]}
  chat: {url: "${CHAT_URL}", format: slack, events: *all}
"""
ROLES = """
from rolemesh import Context, Verdict

def judge(text):
    action = text.split()[0]
    if action == "crash":
        raise ValueError(f"cannot judge {text}")
    return Verdict(action=action, value="clean", reason=f"it says {text}")

async def judge_by_model(text, ctx: Context): return judge(await ctx.ask("small", text))
async def ask(text, ctx: Context): return await ctx.ask("small", text)
async def quote(text, ctx: Context): raise ValueError(await ctx.ask("small", text))
async def give_up(text, ctx: Context): await ctx.hand_over(await ctx.ask("small", text))
async def pass_on(text, ctx: Context): return await ctx.delegate("middle", text)
async def pass_down(text, ctx: Context): return await ctx.delegate("plain", text)
async def call_writer(text, ctx: Context): return await ctx.delegate("writer", text)
"""


def echo(chat):
    return chat.turns[0].text


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    with WebhookReceiver() as receiver, pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPS_URL", receiver.url("ops"))
        patch.setenv("CHAT_URL", receiver.url("chat"))
        patch.setenv("HOOK_SECRET", SECRET)
        file = write_project(tmp_path_factory.mktemp("guarded"), MESH + WEBHOOKS, roles=ROLES)
        with Harness(file, models={"small": ScriptedModel(echo)}, live=True) as harness:
            server, listener = ApiServer("guarded", harness.redis_url, TOKENS), listen("127.0.0.1", 0)
            with server.in_thread(listener), caller(url_of(*listener.getsockname()), TOKENS.read) as api:
                yield SimpleNamespace(client=harness.client, api=api, posts=receiver.posts)


def stream(mesh, run, after=0):
    response = mesh.api.get(
        at("runs", run.id, "events"), params={"follow": False}, headers={"Last-Event-ID": str(after)}
    )
    return [event for _, event in events(response)]


def replies(seen):
    return [event["text"] for event in seen if event["type"] == "model_call"]


def follow(mesh, run):
    """All that a reader gets who is there from the start, and who rejects whatever a person is asked."""
    seen = []
    with mesh.api.stream("GET", at("runs", run.id, "events"), timeout=60) as response:
        for _, event in events(response):
            seen.append(event)
            if event["type"] == "person_asked":
                assert CARD not in json.dumps(stream(mesh, run))
                mesh.client.reject(event["approval"])
    return seen


def announced(mesh, run):
    """The bodies that each webhook got about a run that has ended."""
    until(lambda: any(post.json["data"]["id"] == run.id for post in mesh.posts["ops"]))
    until(lambda: any(f"runs show {run.id}".encode() in post.body for post in mesh.posts["chat"]))
    return [post.json for name in ("ops", "chat") for post in mesh.posts[name] if run.id.encode() in post.body]


CASES = [
    *((flow, action) for flow in ("writer", "asker", "boss", "judged") for action in ("block", "rewrite", "human")),
    *((flow, "block") for flow in ("quoter", "quitter", "caller", "gated", "parent", "each", "retry")),
    ("writer", "crash"),
]


@pytest.fixture(scope="module")
def runs(mesh):
    """Each case's run with what its follower got. They run side by side, which is quicker."""
    started = {case: mesh.client.submit(case[0], f"{case[1]} {CARD}") for case in CASES}
    with ThreadPoolExecutor(len(CASES)) as followers:
        followed = followers.map(partial(follow, mesh), started.values())
        return dict(zip(CASES, zip(started.values(), followed, strict=True), strict=True))


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_text_that_a_guard_has_not_passed_is_in_no_event(mesh, runs, case):
    run, live = runs[case]
    late, resumed = stream(mesh, run), stream(mesh, run, after=3)
    assert (late, resumed) == (live, live[3:])
    assert any(event.get("withheld") for event in live)
    assert CARD not in repr([live, list(run.events()), announced(mesh, run)])
    assert any(CARD in repr(journal) for journal in run.export().journals.values())


def test_the_record_of_a_run_keeps_what_its_events_withhold(mesh, runs):
    run, live = runs["writer", "block"]
    assert (live[-1]["code"], live[-1]["message"]) == ("blocked", WITHHELD)
    assert f"it says block {CARD}" in run.info().error.message
    assert runs["writer", "rewrite"][0].result(60) == "clean"


def test_a_vote_does_not_say_why_a_guarded_answer_was_dropped(mesh):
    run = mesh.client.submit("vote", f"block {CARD}")
    (ended,) = (event for event in follow(mesh, run) if event["type"] == "vote_ended")
    assert ended["dropped"] == [WITHHELD]


def test_a_thread_s_next_run_does_not_tell_why_a_guarded_role_handed_it_over(mesh):
    for workflow, text in (("quitter", CARD), ("plain", "hello")):
        run = mesh.client.submit(workflow, text, thread="ann")
        seen = follow(mesh, run)
        assert [event["reason"] for event in seen if event["type"] == "handed_over"] == [WITHHELD]
        assert CARD not in repr([seen, announced(mesh, run)])


def test_a_role_with_no_output_guard_keeps_its_replies(mesh):
    for workflow in ("plain", "wary"):
        assert replies(follow(mesh, mesh.client.submit(workflow, "hello"))) == ["hello"]
    assert replies(follow(mesh, mesh.client.submit("gated", "pass on"))) == [None, "pass on"]


def test_an_unguarded_step_beside_a_guarded_one_keeps_its_replies_and_errors(mesh):
    run = mesh.client.submit("mixed", f"rewrite {CARD}")
    seen = follow(mesh, run)
    assert replies(seen) == [None, "open"]
    assert [event["message"] for event in seen if "message" in event] == ["ValueError: open"] * 3
    assert ["ValueError: open" in json.dumps(body) for body in announced(mesh, run)] == [True] * 4


def pinned_and_today(before, after):
    def read(guards):
        roles = {name: {"handler": "roles:ask", "guards": guards.get(name, {})} for name in ("first", "second")}
        flow = {"steps": {"one": {"role": "first"}, "either": {"role": ["first", "second"]}}}
        return Mesh.model_validate({"name": "guarded", "roles": roles, "workflows": {"flow": flow}})

    return GuardedText(Definition.of(read(before)), "flow", guards_of(read(after)))


def test_a_guard_counts_whether_it_was_added_or_removed_since_the_run_began():
    guard = {"first": {"output": ["injection"]}}
    hidden = [
        pinned_and_today(*meshes).hides_replies("one", ["first"]) for meshes in (({}, guard), (guard, {}), ({}, {}))
    ]
    assert hidden == [True, True, False]


def test_a_task_that_may_have_been_with_a_guarded_role_counts_as_guarded():
    guarded = pinned_and_today({"second": {"output": ["injection"]}}, {})
    assert (guarded.hides_replies("either", ["first"]), guarded.hides_replies("one", ["first"])) == (True, False)


@pytest.mark.slow
def test_a_guard_that_is_deployed_while_a_run_waits_applies_to_its_events(tmp_path):
    text = "name: late\nroles: {say: {handler: roles:say%s}}\nworkflows: {say: {steps: {do: {role: say}}}}"
    with Cluster(write_project(tmp_path, text % "", roles=f"{ROLES}\ndef say(text): return text")) as cluster:
        old = cluster.orchestrator()
        run = cluster.client.submit("say", f"block {CARD}")
        until(lambda: cluster.role("say").backlog)
        old.stop()
        write_project(tmp_path, text % ", guards: {output: [{handler: roles:judge}]}")
        cluster.up()
        assert CARD in run.wait(60).error.message
        assert CARD not in repr(list(run.events()))
