"""The patterns and what they share, through the real workers and store."""

import asyncio
import json
import re
import sys

import pytest

from rolemesh import Handoff, PermanentError, Result
from rolemesh.cli.app import main
from rolemesh.testing import Harness, ScriptedModel, tool_call
from rolemesh_broker.store.leader.commit import Commit
from rolemesh_protocol.bounds import INLINE_BYTES
from tests.support.cluster import write_project
from tests.support.processes import until

MESH = """
name: teams
max_chain: 2
limits:
  once: {requests_per_day: 1}
  pace: {requests_per_minute: 1200, burst: 50ms}
models:
  one: {model: one, base_url: "http://localhost:1/v1"}
  two: {model: two, base_url: "http://localhost:1/v1"}
tools:
  book: {handler: roles:book, approval: none}
roles:
  writer: {model: one, prompt: Write., tools: [book], reads: [fact]}
  keeper: {model: one, prompt: Keep., output: {type: object}}
  lead: {model: one, prompt: Lead., delegates: [double, critic], delegation_reason: required}
  looper: {model: one, prompt: Loop., delegates: [looper]}
  critic: {model: two, prompt: Criticise.}
  censored: {model: two, prompt: Criticise., guards: {output: [{handler: roles:censor}]}}
  a: {handler: roles:a, tools: [book], delegates: [a, critic], concurrency: 1}
  b: {handler: roles:b, reads: [fact]}
  double: {handler: roles:double, description: Doubles a number.}
  gone: {handler: roles:double, concurrency: 64}
  paced: {handler: roles:double, limits: [pace]}
  limited: {handler: roles:b, limits: [once], concurrency: 64}
workflows:
  by_handlers: {steps: {s: {role: a, review: {role: b}}}}
  by_models: {steps: {s: {role: writer, review: {role: critic}}}}
  guarded: {steps: {s: {role: a, review: {role: censored}}}}
  vote: {steps: {s: {vote: {roles: [a, b, double], by: {role: critic}}}}}
  debate: {steps: {s: {debate: {roles: [writer, a], judge: critic, rounds: 2}}}}
  plan: {steps: {s: {plan: {role: critic, allow: [double]}}}}
  either: {steps: {s: {role: [b, double], for_each: "{{ input }}"}}}
  slowly: {steps: {s: {role: [gone, paced], for_each: "{{ input }}"}}}
  rationed: {steps: {s: {role: [limited, double], for_each: "{{ input }}"}}}
  echo: {triggers: [again], steps: {s: {role: a}}}
  outer: {pinned: ['Say "no" & {{ 6 * 7 }}.'], steps: {s: {workflow: inner}}}
  inner: {pinned: [不写名字], steps: {s: {role: a}}}
  shared:
    board: {fact: {owner: keeper}, count: {owner: a}}
    steps:
      keep: {role: keeper}
      write: {role: writer, input: "{{ steps.keep.handoff }}"}
      count: {role: a, needs: [keep], input: 0}
      read: {role: b, input: "{{ steps.count.handoff.done }}"}
    output: ["{{ board.count }}", "{{ steps.read.output }}"]
  corrected:
    board: {fact: {owner: keeper}}
    steps:
      s: {role: writer, review: {role: b}}
      gate: {human: {question: Go on?}}
      keep: {role: keeper, needs: [gate], input: 0}
"""
ROLES = """
from rolemesh import Verdict

PLAYS, BOOKED = {}, []

async def a(value, ctx):
    return await PLAYS["a"](value, ctx)

async def b(value, ctx):
    return await PLAYS["b"](value, ctx)

def double(number: int) -> int:
    return 2 * number

def book(seat: int) -> str:
    BOOKED.append(seat)
    return f"ticket {len(BOOKED)}"

def censor(review):
    return Verdict(action="rewrite", value={"verdict": review["verdict"]})
"""
FAULT = {"location": "top", "kind": "fact", "severity": "major", "suggestion": "Name the seat."}
REVISE, PASS = {"verdict": "revise", "findings": [FAULT]}, {"verdict": "pass"}


class Model:
    script = ScriptedModel()

    async def ask(self, chat, on_text=None):
        return await self.script.ask(chat)

    async def close(self):
        pass


class Team(Harness):
    def __init__(self, file):
        self.file, self.models = file, {"one": Model(), "two": Model()}
        super().__init__(file, models=self.models)

    def says(self, model, *replies):
        """Gives the list that the model's chats from now on will be in."""
        self.models[model].script = ScriptedModel(*replies)
        return self.models[model].script.chats

    def plays(self, **roles):
        """Each role is an async handler, or a list of its outputs."""
        for role, play in roles.items():
            sys.modules["roles"].PLAYS[role] = play if callable(play) else in_turn(play)

    @property
    def booked(self):
        return sys.modules["roles"].BOOKED


def in_turn(outputs):
    async def play(*_):
        return outputs.pop(0)

    return play


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with Team(write_project(tmp_path_factory.mktemp("teams"), MESH, roles=ROLES)) as team:
        yield team


@pytest.fixture
def mesh(running):
    running.booked.clear()
    return running


@pytest.fixture
def cli(mesh, monkeypatch, capsys):
    def run(*words, file=mesh.file):
        monkeypatch.setenv("ROLEMESH_REDIS_URL", mesh.redis_url)
        monkeypatch.setattr(sys, "argv", ["rolemesh", *words, "--mesh", str(file)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main()
        assert not ended.value.code
        return capsys.readouterr()

    return run


@pytest.fixture
def shown(cli):
    """The words of each row in the table of `runs show`, by path."""

    def rows(run):
        text = re.sub("[├└│─]", " ", cli("runs", "show", run.id).out)
        return {path: rest for path, *rest in map(str.split, text.partition("\nSTEP")[2].strip().splitlines()[1:])}

    return rows


def test_a_handler_revises_without_writing_again_and_a_wrong_review_is_retried(mesh, shown):
    async def author(_, ctx):
        ticket, revision = await ctx.tool("book", seat=1), ctx.revision
        return [ticket, revision.number, revision.draft, revision.findings[0].suggestion] if revision else "first"

    mesh.plays(a=author, b=["looks fine", REVISE, PASS])
    run = mesh.client.submit("by_handlers", "Go.")
    assert run.result(30) == {"s": ["ticket 1", 1, "first", "Name the seat."]}
    assert mesh.booked == [1]
    rows = shown(run)
    assert list(rows) == ["s", "s/draft1", "s/review1", "s/draft2", "s/review2"]
    assert rows["s/review1"][:3] == ["succeeded", "b", "2"]


def test_a_model_goes_on_with_its_conversation_and_repeats_no_turn_or_write(mesh):
    book = tool_call("book", seat=1)
    written = mesh.says("one", book, "Booked.", book, "Seat one is yours.", "You have the first seat.")
    reviewed = mesh.says("two", "Looks fine.", REVISE, REVISE, PASS)
    assert mesh.run("by_models", "Go.") == {"s": "You have the first seat."}
    assert (mesh.booked, [len(chat.turns) for chat in written]) == ([1], [1, 3, 5, 7, 9])
    turns = written[-1].turns
    assert "Name the seat." in turns[4].text
    assert turns[2] == turns[6]
    assert "verdict" in reviewed[0].schema["properties"]


def test_a_revision_is_told_of_a_board_that_has_changed(mesh):
    async def reviewer(about, ctx):
        if about["round"] > 1:
            return PASS
        await asyncio.to_thread(until, lambda: any(each.type == "board_written" for each in run.events(follow=False)))
        return REVISE

    mesh.plays(b=reviewer)
    chats = mesh.says("one", "first", {"fact": "the hall is shut"}, "second")
    run = mesh.client.submit("corrected", "Go.")
    until(lambda: chats)
    mesh.client.answer(until(lambda: list(mesh.client.approvals(run=run.id)))[0].id, True)
    assert run.result(30)["s"] == "second"
    assert "the hall is shut" in chats[-1].turns[-1].text


def test_a_guard_may_rewrite_an_answer_of_the_fixed_shape(mesh):
    mesh.plays(a=["draft"])
    mesh.says("two", REVISE | PASS)
    assert mesh.run("guarded", "Go.") == {"s": "draft"}


def test_a_briefing_that_is_too_large_for_the_envelope_arrives(mesh):
    async def author(_, ctx):
        return len(ctx.revision.draft) if ctx.revision else "x" * 2 * INLINE_BYTES

    mesh.plays(a=author, b=[REVISE, PASS])
    assert mesh.run("by_handlers") == {"s": 2 * INLINE_BYTES}


def test_an_arbiter_must_pick_a_candidate_and_a_failed_voter_is_no_dead_letter(mesh, shown):
    async def refuse(*_):
        raise PermanentError("no opinion")

    mesh.plays(a=[5], b=refuse)
    chats = mesh.says("two", {"index": 2}, {"index": 1})
    run = mesh.client.submit("vote", 3)
    assert run.result(30) == {"s": 6}
    assert chats[0].schema["properties"]["index"]["enum"] == [0, 1]
    assert not list(mesh.client.dead_letters(role="b"))
    rows = shown(run)
    assert [row[1] for row in rows.values()] == ["vote", "a", "b", "double", "critic"]
    assert "no opinion" in " ".join(rows["s/vote2"])


def test_debaters_hear_one_another_and_the_judge_has_the_fixed_shape(mesh, shown):
    mesh.plays(a=[{"position": "stay"}, {"position": "stay"}])
    argued = mesh.says("one", {"position": "go", "argument": "Sun."}, {"position": "Stay", "argument": "Rain."})
    judged = mesh.says("two", {"decision": " "}, {"decision": "stay"})
    run = mesh.client.submit("debate", "Go?")
    assert run.result(30) == {"s": {"decision": "stay", "reasons": [], "confidence": None, "open_questions": []}}
    assert "stay" in argued[1].turns[0].text
    assert json.loads(judged[0].turns[0].text)["ended"] == "agreement"
    assert list(shown(run))[-1] == "s/judge"


def test_a_planner_is_shown_what_roles_take_and_why_its_plan_was_refused(mesh, shown):
    def plan(source):
        steps = {"x": source, "y": "x"}
        return {"steps": [{"id": id, "role": "double", "input": {"$from": need}} for id, need in steps.items()]}

    chats = mesh.says("two", "First, think.", plan("y"), plan("input"))
    run = mesh.client.submit("plan", 3)
    assert run.result(30) == {"s": {"x": 6, "y": 12}}
    assert all(words in chats[-1].turns[0].text for words in ("integer", "Doubles a number.", "wait for one another"))
    assert list(shown(run)) == ["s", "s/plan1", "s/plan2", "s/run", "s/run/x", "s/run/y"]


def test_a_model_delegates_through_typed_tools_and_only_with_a_reason(mesh):
    calls = [tool_call("double", input=value, reason="isolated") for value in (4, "four")]
    chats = mesh.says("one", tool_call("double", input=1), calls, "Done.")
    run = mesh.client.submit("_lead", "Go.")
    assert run.result(30)["output"] == "Done."
    tool = chats[0].tools[0]
    assert (tool.description, tool.parameters["properties"]["input"]) == ("Doubles a number.", {"type": "integer"})
    assert "do this yourself" in chats[1].turns[-1].texts[0]
    doubled, refused = chats[2].turns[-1].texts
    assert ("8" in doubled, "not valid" in refused) == (True, True)
    assert [step.role for step in run.steps()] == ["lead", "double", "double"]


def test_a_model_that_delegates_without_end_is_stopped(mesh):
    chats = mesh.says("one", lambda _: tool_call("looper", input="You do it."))
    assert (mesh.client.submit("_looper", "Go.").wait(30).error.code, len(chats)) == ("depth_exceeded", 4)


def test_delegation_three_deep_needs_only_one_slot(mesh, shown):
    async def leaves(depth, ctx):
        return sum(await asyncio.gather(*(ctx.delegate("a", depth - 1) for _ in range(2)))) if depth else 1

    mesh.plays(a=leaves)
    run = mesh.client.submit("_a", 3)
    assert run.result(30)["output"] == 8
    assert [row[:3] for row in shown(run).values()] == [["succeeded", "a", "1"]] * 15


def roles_of(run):
    run.result(20)
    return [step.role for step in run.steps() if step.role]


def test_a_list_of_roles_shares_the_work_and_passes_over_a_paused_role(mesh):
    mesh.plays(b=[0] * 4)
    assert set(roles_of(mesh.client.submit("either", [1, 2, 3, 4]))) == {"b", "double"}
    for role in ("b", "double"):
        mesh.client.pause(role)
    run = mesh.client.submit("either", [1, 2])
    until(run.steps)
    mesh.client.unpause("double")
    try:
        assert roles_of(run) == ["double"] * 2
    finally:
        mesh.client.unpause("b")


def test_a_list_of_roles_passes_over_one_whose_limit_is_used_up(mesh):
    mesh.plays(b=[0] * 2)
    assert sorted(roles_of(mesh.client.submit("rationed", [1, 2, 3, 4]))) == ["double"] * 3 + ["limited"]
    assert roles_of(mesh.client.submit("rationed", [1])) == ["double"]


def test_a_list_of_roles_waits_for_a_limit_rather_than_go_to_a_role_with_no_worker(mesh):
    mesh._workers["gone"].drain(0)
    until(lambda: not mesh.client.status().roles["gone"].workers)
    assert roles_of(mesh.client.submit("slowly", [1, 2, 3, 4])) == ["paced"] * 4


@pytest.mark.parametrize(("most", "started", "words"), [(100, [1, 2], "max_chain"), (1, [1], "have set off 1 runs")])
def test_events_start_runs_once_and_within_both_bounds(mesh, monkeypatch, most, started, words):
    seen = []

    async def echo(number, ctx):
        ctx.emit("again", number + 1)
        if ctx.attempt == 1:
            raise RuntimeError("not yet")
        seen.append((number, ctx.pinned, ctx.metadata))

    monkeypatch.setattr("rolemesh_broker.store.leader.commit.MAX_TRIGGERED_RUNS", most)
    mesh.plays(a=echo)
    mesh.run("echo", 0, pinned=["Mine."], metadata={"user": 1})
    until(lambda: [letter for letter in mesh.client.dead_letters() if words in letter.message])
    assert seen == [(0, ("Mine.",), {"user": 1}), *((number, (), {"user": 1}) for number in started)]


def test_deleting_a_run_deletes_its_event_that_a_full_backlog_refused(mesh, monkeypatch):
    async def echo(secret, ctx):
        ctx.emit("again", secret)

    trigger = Commit.trigger
    monkeypatch.setattr(Commit, "trigger", lambda commit, head, values, _, keep: trigger(commit, head, values, 0, keep))
    mesh.plays(a=echo)
    run = mesh.client.submit("echo", "card 4111")
    run.result(30)
    (letter,) = until(lambda: [each for each in mesh.client.dead_letters() if "max_backlog" in each.message])
    assert run.id in letter.message
    run.delete()
    assert letter.id not in [each.id for each in mesh.client.dead_letters()]


def test_handlers_and_models_share_the_board_and_hand_offs(mesh):
    async def count(_, ctx):
        ctx.board["count"] = ctx.board.get("count", 0) + 1
        return Result("long", handoff=Handoff(done=f"saw {sorted(ctx.board)}"))

    async def read(done, ctx):
        cell = ctx.board.cell("fact")
        return [done, dict(ctx.board), cell.version, cell.source]

    mesh.plays(a=count, b=read)
    chats = mesh.says("one", {"fact": "blue", "essay": "At length.", "handoff": {"done": "Chose it."}}, "Written.")
    assert mesh.run("shared", "Go.") == [1, ["saw ['count']", {"fact": "blue"}, 1, "keep"]]
    assert [words in chats[1].turns[0].text for words in ("blue", "Chose it.", "At length.")] == [True, True, False]


def test_pinned_constraints_reach_the_prompt_of_a_childs_delegate_word_for_word(mesh, cli):
    async def ask(_, ctx):
        return await ctx.delegate("critic", "Go.")

    mesh.plays(a=ask)
    chats = mesh.says("two", "Done.")
    mesh.client.get(cli("submit", "outer", "--input", "1", "--pin", "Under <5>\nlines.").out.strip()).result(30)
    assert all(rule in chats[0].system for rule in ('Say "no" & {{ 6 * 7 }}.', "不写名字", "Under <5>\nlines."))


def test_check_prints_design_warnings_and_passes(cli, tmp_path):
    file = write_project(
        tmp_path, f"name: wordy\ninstructions: {'x' * 2001}\nworkflows: {{w: {{steps: {{s: {{value: 1}}}}}}}}"
    )
    assert "mesh.yaml:2: instructions are 2,001 bytes long" in "".join(cli("check", file=file))
