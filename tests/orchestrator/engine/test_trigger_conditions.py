from rolemesh import Result
from rolemesh_orchestrator.service.batches.triggers import Triggers
from tests.orchestrator.engine.simulator import Simulator


def test_an_event_whose_condition_is_the_text_false_starts_no_run():
    sim = Simulator("""
        name: test
        roles: {a: {handler: x:y}}
        workflows:
          main: {steps: {s: {role: a}}}
          notify: {triggers: [{event: row, when: "{{ event }}"}], steps: {s: {role: a}}}
    """)
    sim.submit("main", 0)
    sim.play(a=lambda request: Result(0, effects={"events": [{"name": "row", "payload": "FALSE"}]}))
    (refusal,) = Triggers(sim.mesh).runs_for(sim.emitted.pop(), sim.run("r").run)
    assert refusal.code == "expression_error" and "'FALSE' is text" in str(refusal)
