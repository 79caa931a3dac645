"""What the engine takes from its caller, besides the events about tasks."""

from rolemesh_protocol import ids
from rolemesh_protocol.inbox.events import UsageReported
from rolemesh_protocol.messages.result import Usage
from tests.orchestrator.engine.simulator import team


def test_the_sampler_of_one_run_does_not_decide_for_another():
    traced, untraced = team({"role": "a"}), team({"role": "a"})
    untraced.run().run.is_traced = lambda traceparent: False
    assert [ids.is_sampled(sim.take().traceparent) for sim in (traced, untraced)] == [True, False]


def test_a_model_call_names_its_journal_entry_if_the_worker_did():
    sim = team({"role": "a"})
    task = sim.take().task_id
    for call in (0, None):
        event = UsageReported(task=task, model="m", usage=Usage(input_tokens=3), seconds=0.5, call=call)
        sim.act("r", lambda run, event=event: run.record_model_call(event))
    named, unnamed = sim.history("model_call")
    assert named == unnamed | {"call": 0}
    assert unnamed == {
        "at": sim.now,
        "type": "model_call",
        "path": "s",
        "estimated": False,
        "model": "m",
        "input_tokens": 3,
        "output_tokens": 0,
        "usd": None,
        "seconds": 0.5,
    }
