"""What tasks share: the blackboard, pinned constraints, hand-offs, delegates and events."""

import pytest

from rolemesh_orchestrator.service.batches.triggers import Triggers
from rolemesh_orchestrator.service.dispatch.role_pools import RolePools
from rolemesh_protocol.messages.result import Handoff, Result
from rolemesh_protocol.messages.waits import Delegation, Question, Suspension, Wait
from tests.orchestrator.engine.simulator import Simulator, error, team

BOARD = {"k": {"owner": "a", "expires": "1m"}}
READER = {"b": {"reads": ["k"]}}


def writing(value, output="done"):
    return Result(output, effects={"writes": {"k": value}, "events": [{"name": "wrote", "payload": value}]})


def delegating(role):
    return Suspension(waits=(Wait(key=0, delegation=Delegation(role=role, input="part")),))


def chain(*roles, **options):
    steps = {
        f"s{n}": {"role": role, "input": 0, "needs": [f"s{n - 1}" if n > 1 else "s"]}
        for n, role in enumerate(roles)
        if n
    }
    return team({"role": roles[0]}, more=steps, board=BOARD, roles=READER, **options)


def test_a_role_sees_only_its_keys_and_history_says_which_version():
    sim = chain("a", "b", "c")
    asked = sim.play(a=writing(1), b=0, c=0)
    seen = {"version": 1, "present": True, "value": 1, "source": "s", "at": 1000, "writable": False}
    assert (asked["b"][0].briefing, asked["c"][0].briefing) == ({"board": {"k": seen}}, None)
    assert [(each["path"], each["versions"]) for each in sim.history("board_read")] == [
        ("s", {"k": 0}),
        ("s1", {"k": 1}),
    ]


@pytest.mark.parametrize(
    ("result", "code"), [(writing(1), "not_permitted"), (Result(1, effects=[1]), "invalid_output")]
)
def test_a_result_with_effects_that_are_refused_has_none(result, code):
    sim = chain("a", "b")
    sim.play(a=0, b=result)
    assert (sim.head().error.code, sim.emitted, sim.history("board_written")) == (code, [], [])


def test_a_stale_write_is_tried_again_on_the_new_value():
    sim = team({"role": "a", "for_each": [1, 2]}, board=BOARD, output="{{ board.k }}")
    for request in (sim.take(), sim.take()):
        sim.reply(request, writing(1))
    sim.finish(lambda request: writing(request.briefing["board"]["k"]["value"] + 1))
    assert (sim.output(), len(sim.emitted)) == (2, 2)
    assert [each["code"] for each in sim.history("attempt_failed")] == ["stale_write"]


def test_an_expired_key_keeps_only_its_version():
    sim = chain("a", "b")
    sim.play(a=writing(1))
    sim.wait(60)
    cell = sim.take("b").briefing["board"]["k"]
    assert (cell["version"], cell["present"], cell["value"]) == (1, False, None)


@pytest.mark.parametrize(("second", "outdated"), [(2, True), (1, False)])
def test_a_correction_marks_what_was_built_on_the_old_value(second, outdated):
    sim = chain("a", "b", "c", "a", output=[f"{{{{ steps.{name}.outdated }}}}" for name in ("s", "s1", "s2", "s3")])
    sim.play(a=writing(1))
    sim.play(b=0)
    sim.wait(60)
    sim.play(c=0, a=writing(second))
    assert sim.output() == [False, outdated, outdated, False]


@pytest.mark.parametrize(
    ("step", "roles"),
    [
        (
            {"role": "a", "review": {"role": "boss"}},
            {"a": (writing(1, "x"), writing(2, "y")), "boss": ({"verdict": "revise"}, {"verdict": "pass"})},
        ),
        ({"vote": {"roles": ["a"] * 3}}, {"a": (writing(1, "x"), writing(2, "y"), writing(3, "y"))}),
        (
            {"plan": {"role": "a", "allow": ["b"]}},
            {"a": (writing(1, {"steps": []}), writing(2, {"steps": [{"id": "x", "role": "b"}]})), "b": 0},
        ),
    ],
)
def test_only_the_chosen_answer_has_effects(step, roles):
    sim = team(step, board=BOARD, output="{{ board.k }}")
    sim.play(**roles)
    assert (sim.output(), [each.event.payload for each in sim.emitted]) == (2, [2])


def test_pinned_constraints_reach_children_and_delegates():
    sim = Simulator("""
        name: test
        roles: {a: {handler: x:y, delegates: [b]}, b: {handler: x:y}}
        workflows:
          main: {pinned: [No names.], steps: {s: {workflow: inner}}}
          inner: {pinned: [Be brief., No names.], steps: {s: {role: a}}}
    """)
    sim.submit("main")
    asked = sim.play(a=(delegating("b"), 1), b=2)
    assert [each.briefing for each in asked["a"] + asked["b"]] == [{"pinned": ["No names.", "Be brief."]}] * 3


def test_a_later_step_can_take_the_hand_off_of_a_reviewed_draft():
    sim = team({"role": "a", "review": {"role": "boss"}}, more={"t": {"value": "{{ steps.s.handoff.done }}"}})
    handoff = Handoff(done="drafted")
    sim.play(a=Result("long", handoff=handoff), boss={"verdict": "pass"})
    assert sim.output() == {"t": "drafted"}


def test_endless_delegation_ends_at_the_depth_limit():
    sim = team({"role": "a"}, roles={"a": {"delegates": ["a"]}})

    def endless(request):
        settled = sim.journals[request.idempotency_key].get(0)
        return error(code=settled.error.code) if settled else delegating("a")

    assert len({request.task_id for request in sim.play(a=endless)["a"]}) == 4
    assert (sim.head().error.code, len(sim.letters)) == ("depth_exceeded", 1)


def test_a_role_that_is_not_listed_gets_no_delegation():
    sim = team({"role": "a"})
    request, _ = sim.play(a=(delegating("b"), 1))["a"]
    assert sim.journals[request.idempotency_key][0].error.code == "not_permitted"


def test_an_unanswered_question_expires_into_the_journal():
    sim = team({"role": "a"})
    question = Question(kind="tool", question="May I?", expires_in=5)
    (request,) = sim.play(a=Suspension(waits=(Wait(key=0, question=question),)))["a"]
    assert sim.head().status == "waiting"
    sim.wait(5)
    assert sim.journals[request.idempotency_key][0].verdict == "expired"
    assert sim.take("a").attempt == 1


def test_an_undo_cannot_hand_over_a_run_that_has_stopped():
    sim = team({"role": "a", "undo": {"role": "undoer"}}, more={"t": {"role": "b", "input": 0, "needs": ["s"]}})
    sim.play(a=1, b=error(), undoer=Suspension(handover="help"))
    assert sim.head().status == "failed"
    assert {letter.kind for letter in sim.letters.values()} == {"task", "undo"}


def test_a_task_for_a_list_of_roles_goes_to_the_one_with_most_room():
    (ticket,), pools = team({"role": ["a", "b", "c"]}).ready.values(), RolePools()
    pools.add(ticket)
    given = []
    pools.assign(lambda *_: 0, lambda *pair: given.append(pair))
    assert not given
    pools.assign(lambda role, _: {"a": 1}.get(role, 2), lambda *pair: given.append(pair))
    pools.assign(lambda *_: 1, lambda *pair: given.append(pair))
    assert given == [(ticket, "b")]


def test_the_role_that_took_a_task_keeps_it_through_waits_and_revisions():
    sim = team({"role": ["a", "b"], "review": {"role": "boss"}}, roles={"b": {"delegates": ["c"]}})
    sim.assign(*sim.ready, "b")
    for answers in ({"b": delegating("c")}, {"b": "draft"}):
        sim.play(**answers)
        sim.play(c=1, boss={"verdict": "revise"})
        assert [(ticket.role, ticket.choices) for ticket in sim.ready.values()] == [("b", ())]


def test_events_start_runs_until_the_chain_is_too_long():
    sim = Simulator("""
        name: test
        max_chain: 2
        roles: {a: {handler: x:y}}
        workflows:
          main: {triggers: [{event: again, input: "{{ event + 1 }}"}], steps: {s: {role: a}}}
          never: {triggers: [other, {event: again, when: "{{ event < 0 }}"}], steps: {s: {role: a}}}
    """)
    sim.submit("main", 0)
    run_id, inputs = "r", []
    for _ in range(3):
        asked = sim.play(
            a=lambda request: Result(0, effects={"events": [{"name": "again", "payload": request.payload}]})
        )
        inputs.append(asked["a"][0].payload)
        (started,) = Triggers(sim.mesh).runs_for(sim.emitted.pop(), sim.run(run_id).run)
        if isinstance(started, tuple):
            run_id = sim.admit(*started)
    assert (inputs, started.code, sim.head(run_id).origin) == ([0, 1, 2], "depth_exceeded", "r")
