"""A redacted export has no copy of a value in the engine's records, and those records can still be read."""

import pytest

from rolemesh_protocol import jsonvalue
from rolemesh_protocol.messages.wait_reasons import limit_reason
from rolemesh_protocol.messages.waits import Question, Suspension, Wait
from rolemesh_protocol.redaction.exports import redact
from rolemesh_protocol.runs.calls import JournalEntry
from rolemesh_protocol.runs.export import Export, RunExport
from rolemesh_protocol.runs.records import FORMAT
from tests.orchestrator.engine.simulator import team

CARD = "4111-1111"
FINDING = {"location": "top", "kind": "fact", "severity": "minor", "suggestion": f"leave out {CARD}"}


def export_of(sim, *journal):
    stored = sim.store["r"]
    nodes, values = (
        {key: jsonvalue.loads(data) for key, data in each.items()} for each in (stored.nodes, stored.values)
    )
    run = RunExport(
        head=sim.head(), nodes=nodes, values=values, history=stored.history, approvals=[*sim.questions.values()]
    )
    journals = {"key": list(journal)}
    return Export(format=FORMAT, mesh="team", run="r", summary={}, runs={"r": run}, journals=journals, definition=None)


@pytest.mark.parametrize(
    ("step", "answers"),
    [
        ({"vote": {"roles": ["a", "b", "c"]}}, {"a": {"card": CARD}, "b": "yes", "c": "yes"}),
        (
            {"role": "a", "review": {"role": "boss"}},
            {"a": {"card": CARD}, "boss": {"verdict": "pass", "findings": [FINDING]}},
        ),
        (
            {"plan": {"role": "boss", "allow": ["a"]}},
            {"boss": {"steps": [{"id": "x", "role": "a", "input": {"card": CARD}}]}, "a": "paid"},
        ),
    ],
    ids=["dissent", "findings", "plan"],
)
def test_the_notes_of_a_pattern_are_redacted(step, answers):
    sim = team(step)
    sim.play(**answers)
    assert sim.head().status == "succeeded"
    assert CARD.encode() not in redact(export_of(sim), ["card"]).encode()


@pytest.mark.parametrize("kind", ["signal", "checkpoint"])
def test_names_that_are_made_from_data_are_redacted(kind):
    sim = team({"value": {"card": CARD}}, more={"paid": {"wait_for": {"signal": "paid-{{ steps.s.output.card }}"}}})
    sim.signal(f"refunded-{CARD}")
    entry = JournalEntry(number=1, key="k", kind=kind, name=f"paid-{CARD}", attempt=1, at=0)
    assert CARD.encode() not in redact(export_of(sim, entry), ["card"]).encode()


def test_a_short_value_leaves_the_kind_of_a_wait_reason_readable():
    sim = team({"role": "a", "input": {"surname": "Lim"}})
    sim.reply(sim.take(), Suspension(seconds=1, reason=limit_reason("api:", "rate", 1)))
    assert redact(export_of(sim), ["surname"]).root.state("s").reason.kind == "limit"


def test_a_short_value_leaves_the_digests_in_the_history_whole():
    sim = team({"plan": {"role": "boss", "allow": ["a"]}})
    sim.signal("go")
    sim.play(boss={"steps": [{"id": "x", "role": "a"}]})
    digests = [sim.history("signal_received")[0]["payload"], sim.history("plan_accepted")[0]["plan"]]
    sim.play(a={"cvv": [digest[:3] for digest in digests]})
    history = redact(export_of(sim), ["cvv"]).root.history
    assert [event[name] for event in history for name in ("payload", "plan") if name in event] == digests


def test_the_choices_of_a_question_are_redacted():
    sim = team({"role": "a", "input": {"card": CARD}})
    question = Question(kind="user", question="Which card?", output_schema={"enum": [CARD, "another"]})
    sim.reply(sim.take(), Suspension(waits=(Wait(key=1, question=question),)))
    assert CARD.encode() not in redact(export_of(sim), ["card"]).encode()
