"""Review, vote, debate and plan, against roles that misbehave and under each modifier."""

import pytest

from rolemesh_protocol.messages.result import Result
from tests.orchestrator.engine.simulator import error, team

REVIEW = {"role": "a", "review": {"role": "boss"}}
VOTE = {"vote": {"roles": ["a", "b", "c"]}}
DEBATE = {"debate": {"roles": ["a", "b"], "judge": "boss", "rounds": 2, "time": "1m"}}
PLAN = {"plan": {"role": "boss", "allow": ["a", "b"], "max_steps": 3, "replans": 1}}
PASS, DECISION = {"verdict": "pass"}, {"decision": "yes"}
ONE_STEP = {"steps": [{"id": "x", "role": "a"}]}
REWRITE = "Here is the whole of it, as it should have been written. " * 8


def found(severity="major", verdict="revise", suggestion="mend it"):
    finding = {"location": "top", "kind": "fact", "severity": severity, "suggestion": suggestion}
    return {"verdict": verdict, "findings": [finding]}


def fresh(request):
    return f"draft {request.task_id}"


def voting(**rule):
    return {"vote": VOTE["vote"] | rule}


def test_a_revision_is_told_the_findings_and_shares_the_journal_of_its_draft():
    sim = team(REVIEW)
    first, second = sim.play(a=("one", "two"), boss=(found(), PASS | {"output": "mine"}))["a"]
    assert sim.output()["output"] == "two"
    assert first.idempotency_key == second.idempotency_key
    assert second.briefing == {"draft": "one", "feedback": [{"findings": found()["findings"], "edited": False}]}


@pytest.mark.parametrize(
    ("author", "review", "rounds"),
    [
        (fresh, found(), 3),
        (fresh, found("critical", "pass"), 3),
        (fresh, {"verdict": "revise"}, 3),
        (fresh, found("minor", "reject"), 1),
        ("the same", found(), 1),
        (lambda request: " ".join(map(str, range(200))) + request.task_id, found(), 2),
    ],
)
def test_a_review_ends_and_lets_no_serious_finding_through(author, review, rounds):
    sim = team(REVIEW)
    assert len(sim.play(a=author, boss=review)["boss"]) == rounds
    assert sim.head().error.code == "review_failed"


def test_minor_findings_go_through_with_a_warning():
    sim = team(REVIEW)
    sim.play(a=fresh, boss=found("minor"))
    assert sim.output()["findings"] == found("minor")["findings"]
    assert "minor findings" in sim.head().warnings[0]


def test_a_rewrite_is_set_aside_or_goes_to_the_editor():
    roles = {"a": ("one", "two"), "boss": (found(suggestion=REWRITE), PASS), "editor": "edited"}
    assert REWRITE not in str(team(REVIEW).play(**roles)["a"][1].briefing)
    sim = team({"role": "a", "review": {"role": "boss", "editor": "editor"}})
    assert sim.play(**roles)["editor"][0].payload["findings"][0]["suggestion"] == REWRITE
    assert sim.output()["output"] == "edited"


@pytest.mark.parametrize("author", [fresh, "the same"])
def test_a_person_sees_the_findings_and_can_ask_for_more_rounds(author):
    sim = team(REVIEW | {"on_error": "human"})
    sim.play(a=author, boss=found())
    (question,) = sim.questions.values()
    assert question.arguments["findings"] == found()["findings"]
    sim.decide(question, "approved")
    sim.play(a="better", boss=lambda request: PASS if request.payload["output"] == "better" else found())
    assert sim.output()["output"] == "better"


def test_a_corrected_input_holds_for_the_reviewer_and_for_revisions():
    sim = team(REVIEW)
    sim.play(a=error())
    sim.resume(letters=list(sim.letters), input="mended")
    asked = sim.play(a=fresh, boss=(found(), PASS))
    assert [each.payload for each in asked["a"]] == [each.payload["input"] for each in asked["boss"]] == ["mended"] * 2


def test_drafts_are_undone_once():
    sim = team(REVIEW | {"undo": {"role": "undoer"}})
    asked = sim.play(a=("one", "two", "three"), boss=found(), undoer=None)
    assert [request.payload for request in asked["undoer"]] == ["three"]


def sure(output, confidence):
    return Result(output, confidence=confidence)


def dated(output, date):
    return Result(output, evidence=[{"date": date}])


@pytest.mark.parametrize(
    ("step", "answers", "chosen", "dissent"),
    [
        (VOTE, ["no", "Yes ", "yes"], "Yes ", ["a"]),
        (VOTE, [error(), False, False], False, []),
        (voting(weights={"a": 3}), ["no", "yes", "yes"], "no", ["b", "c"]),
        (voting(key="k"), [{"k": 1, "why": 1}, {"k": 1.0}, {}], {"k": 1, "why": 1}, []),
        (voting(by="priority"), ["", "no", "yes"], "no", ["c"]),
        (voting(by="confidence"), [sure(1, 0.5), sure(2, 0.9), 1], 2, ["a", "c"]),
        (voting(by="freshness"), [dated(1, "2020-01-01"), dated(2, "2024-01-01"), dated(1, "soon")], 2, ["a", "c"]),
        (voting(by={"role": "boss"}), [1, 1, 2], 2, ["a", "b"]),
        (voting(quorum=1) | {"min_confidence": 0.5}, [sure(1, 0.4), 1, sure(2, 0.5)], 2, []),
    ],
)
def test_a_vote_chooses_an_answer_and_records_dissent(step, answers, chosen, dissent):
    sim = team(step)
    sim.play(**dict(zip("abc", answers, strict=True)), boss={"index": 2})
    assert (sim.output()["output"], [each["role"] for each in sim.output()["dissent"]]) == (chosen, dissent)
    assert not sim.letters


@pytest.mark.parametrize(
    ("step", "answers", "code"),
    [
        (VOTE, [1, 2, 3], "vote_tied"),
        (voting(by="freshness"), [1, 1, 2], "vote_tied"),
        (VOTE, [1, error(), error()], "no_quorum"),
        (VOTE, [None, " ", []], "no_quorum"),
        (VOTE | {"min_confidence": 0.5}, [sure(1, 0.1), 1, sure(1, 1)], "no_quorum"),
    ],
)
def test_a_vote_that_decides_nothing_fails_and_is_held_again_on_resume(step, answers, code):
    sim = team(step)
    sim.play(**dict(zip("abc", answers, strict=True)))
    assert sim.head().error.code == code
    sim.resume()
    sim.play(**dict.fromkeys("abc", sure(7, 1)))
    assert sim.output()["output"] == 7


@pytest.mark.parametrize(
    ("step", "bad", "good"),
    [
        (REVIEW, "looks fine", PASS),
        (voting(by={"role": "boss"}), {"index": 3}, {"index": 0}),
        (voting(by={"role": "boss"}), {"index": -1}, {"index": 0}),
        (DEBATE, {"decision": " "}, DECISION),
    ],
)
def test_only_an_answer_that_made_no_sense_is_asked_for_again(step, bad, good):
    sim = team(step)
    sim.play(a=1, b=2, c=3, boss=bad)
    assert sim.head().error.code == "invalid_output"
    sim.resume()
    sim.play(boss=good)
    assert sim.head().status == "succeeded"


@pytest.mark.parametrize(
    ("a", "b", "ended", "speeches"),
    [
        ("yes", "no", "rounds", 4),
        ({"position": "Yes", "argument": "1"}, {"position": "yes", "argument": "2"}, "agreement", 2),
        ("yes", error(), "rounds", 2),
        ("", error(), "silence", 0),
    ],
)
def test_a_debate_always_ends_with_the_judge(a, b, ended, speeches):
    sim = team(DEBATE)
    (judge,) = sim.play(a=a, b=b, boss=sure(DECISION | {"extra": 1}, 0.7))["boss"]
    assert (judge.payload["ended"], len(judge.payload["transcript"])) == (ended, speeches)
    assert sim.output()["output"] == DECISION | {"reasons": [], "confidence": None, "open_questions": []}
    assert sim.output()["confidence"] == 0.7


def test_a_debater_that_outlasts_the_time_is_stopped():
    sim = team(DEBATE)
    slow = sim.take("b")
    sim.play(a="yes")
    sim.wait(60)
    sim.reply(slow, error(code="cancelled"))
    (judge,) = sim.play(boss=DECISION)["boss"]
    assert (judge.payload["ended"], len(judge.payload["transcript"])) == ("time", 1)
    assert sim.head().status == "succeeded"


@pytest.mark.parametrize(
    ("steps", "reason"),
    [
        ([{"id": "x", "needs": ["y"]}, {"id": "y", "input": {"$from": "x"}}], "wait for one another"),
        ([{"id": name} for name in "wxyz"], "from 1 to 3"),
        ([], "from 1 to 3"),
        ([{"id": "x", "role": "undoer"}], "are allowed"),
        ([{"id": "x"}, {"id": "x"}], "id of its own"),
        ([{"id": "x/y"}], "id of its own"),
        ([{"id": "x", "input": [{"$from": "y"}]}], "no step"),
        ([{"id": "x", "input": {"$from": "input", "path": 1}}], "a reference"),
    ],
)
def test_a_faulty_plan_is_sent_back_a_bounded_number_of_times(steps, reason):
    sim = team(PLAN)
    _, again = sim.play(boss={"steps": [{"role": "a"} | step for step in steps]})["boss"]
    assert reason in again.payload["rejected"]["reasons"][0]
    assert (sim.head().error.code, sim.ready) == ("invalid_plan", {})


def test_a_plan_runs_in_parallel_and_stays_data():
    sim = team(PLAN)
    first = [{"id": "x", "role": "a", "input": "{{ 6 * 7 }}"}, {"id": "y", "role": "a", "input": [{"$from": "input"}]}]
    last = {"id": "z", "role": "b", "input": [{"$from": "x"}, {"$from": "y", "path": "0"}]}
    sim.play(boss={"steps": [*first, last]})
    assert len(sim.ready) == 2
    sim.play(**dict.fromkeys("ab", lambda request: request.payload))
    assert sim.output()["output"]["z"] == ["{{ 6 * 7 }}", "topic"]


PATTERNS = pytest.mark.parametrize(
    ("step", "boss", "needed"),
    [
        (REVIEW, PASS, "a"),
        (voting(by={"role": "boss"}), {"index": 0}, "boss"),
        (DEBATE, DECISION, "boss"),
        (PLAN, ONE_STEP, "a"),
    ],
    ids=["review", "vote", "debate", "plan"],
)


@PATTERNS
@pytest.mark.parametrize(("on_error", "output"), [("continue", None), ({"use": 5}, 5), ({"role": "spare"}, 6)])
def test_on_error_deals_with_each_item(step, boss, needed, on_error, output):
    sim = team(step | {"for_each": [1, 2], "max_parallel": 1, "on_error": on_error})
    sim.play(**{"a": 1, "b": 2, "c": 3, "boss": boss, "spare": 6, needed: error()})
    assert sim.output()["output"] == [output] * 2
    assert len(sim.letters) == (2 if on_error == "continue" else 0)


@PATTERNS
def test_a_failure_that_a_person_rejects_can_be_redriven(step, boss, needed):
    sim, roles = team(step | {"on_error": "human"}), {"a": 1, "b": 2, "c": 3, "boss": boss}
    sim.play(**roles | {needed: error()})
    sim.decide(*sim.questions.values(), "rejected")
    (letter,) = sim.letters
    sim.resume(letters=[letter])
    sim.play(**roles)
    assert (sim.head().status, sim.letters) == ("succeeded", {})


@PATTERNS
def test_the_deadline_ends_a_pattern_and_resume_keeps_its_answers(step, boss, needed):
    sim, roles = team(step, deadline="30s"), {"a": 1, "b": 2, "c": 3, "boss": boss}
    last = "a" if step is PLAN else "boss"
    sim.play(**{role: answer for role, answer in roles.items() if role != last})
    sim.wait(30)
    assert (sim.head().error.code, sim.ready) == ("deadline_exceeded", {})
    sim.resume()
    assert sim.play(**roles).keys() == {last}
    assert sim.head().status == "succeeded"
