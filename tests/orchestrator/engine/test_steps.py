"""What each kind of step and modifier does."""

import pytest

from rolemesh_protocol.bounds import MAX_PAYLOAD_BYTES, MAX_TASKS
from rolemesh_protocol.messages.result import Result
from tests.orchestrator.engine.simulator import Simulator, error, team

ROLES = """
name: test
roles:
  a: {handler: x:y}
  b: {handler: x:y}
workflows:
"""


def simulate(workflows, value=None):
    sim = Simulator(ROLES + workflows)
    sim.submit("main", value)
    return sim


def test_a_skipped_step_skips_its_dependents_unless_they_say_otherwise():
    sim = simulate("""
  main:
    steps:
      yes_: {value: 1}
      no_: {value: 2, when: "{{ false }}"}
      all: {value: 3, needs: [yes_, no_]}
      any: {value: 4, needs: [yes_, no_], run_if: any_succeeded}
      none: {value: 5, needs: [no_], run_if: any_succeeded}
      always: {value: "{{ steps.no_.status }}", run_if: always}
""")
    assert sim.output() == {"all": None, "any": 4, "none": None, "always": "skipped"}


def test_reading_a_skipped_output_fails_and_names_the_step():
    sim = simulate("""
  main:
    steps:
      first: {value: 2, when: "{{ false }}"}
      second: {value: "{{ steps.first.output }}", run_if: always}
""")
    failure = sim.head().error
    assert (failure.code, failure.step) == ("expression_error", "second")
    assert "skipped" in failure.message


def test_for_each_keeps_to_max_parallel_and_to_the_order_of_its_items():
    sim = simulate("  main: {steps: {each: {role: a, for_each: [1, 2, 3], max_parallel: 2}}}")
    first, second = sim.take(), sim.take()
    assert not sim.ready
    sim.reply(second, "two")
    sim.reply(sim.take(), "three")
    sim.reply(first, "one")
    assert sim.output() == {"each": ["one", "two", "three"]}


def test_for_each_over_something_else_than_a_list_says_so():
    sim = simulate('  main: {steps: {each: {role: a, for_each: "{{ input }}"}}}', "abc")
    assert sim.head().error.message == 'for_each needs a list, and got "abc"'


def test_a_continued_item_is_null_and_listed_and_a_dead_letter():
    sim = simulate("""
  main:
    steps:
      each: {role: a, for_each: [1, 2], on_error: continue}
    output: "{{ [steps.each.output, steps.each.errors] }}"
""")
    sim.finish(lambda request: error("odd") if request.payload == 1 else "even")
    assert sim.output() == [[None, "even"], [{"index": 0, "code": "handler_error", "message": "odd"}]]
    assert [letter.path for letter in sim.letters.values()] == ["each/0/try"]


def test_a_failure_that_a_fallback_answers_is_no_dead_letter():
    sim = simulate("""
  main:
    steps:
      value: {role: a, on_error: {use: "{{ error.message }}"}}
      other: {role: a, on_error: {role: b}}
""")
    sim.finish(lambda request: error("down") if request.receiver == "a" else "spare")
    assert (sim.output(), sim.letters) == ({"value": "down", "other": "spare"}, {})


def test_a_stale_result_is_marked_and_without_one_the_task_is_a_dead_letter():
    sim = simulate("""
  main:
    steps:
      ask: {role: a, on_error: cached}
    output: "{{ [steps.ask.output, steps.ask.stale] }}"
""")
    sim.finish(lambda _: "fresh")
    sim.submit("main", None, "again")
    sim.submit("main", "new input", "other")
    sim.finish(lambda _: error("down"))
    assert (sim.output(), sim.output("again")) == (["fresh", False], ["fresh", True])
    assert "stale" in sim.head("again").warnings[0]
    assert (sim.head("other").error.message, list(sim.letters)) == ("down", ["other.1"])


def test_expressions_see_a_results_notes():
    sim = simulate("""
  main:
    steps:
      ask: {role: a}
    output: "{{ [steps.ask.confidence, steps.ask.summary, steps.ask.evidence] }}"
""")
    sim.finish(lambda _: Result(1, confidence=0, summary="short", evidence=[{"source": "s"}]))
    assert sim.output() == [0, "short", [{"source": "s"}]]


def test_a_workflow_that_calls_itself_ends_at_the_depth_limit():
    sim = simulate("  main: {steps: {again: {workflow: main}}}")
    sim.finish(None)
    assert (sim.head().error.code, len(sim.store)) == ("depth_exceeded", 11)


def test_a_run_may_not_have_more_tasks_than_the_bound():
    sim = simulate("  main: {steps: {first: {role: a}, each: {role: a, needs: [first], for_each: [1, 2, 3, 4]}}}")
    sim.run().run.head.numbered = MAX_TASKS - 3
    sim.reply(sim.take(), "done")
    assert (sim.head().error.code, sim.head().numbered, sim.ready) == ("too_large", MAX_TASKS, {})


def test_too_many_items_are_refused_before_any_task_starts():
    sim = simulate('  main: {steps: {each: {role: a, for_each: "{{ input }}"}}}', [0] * 100_001)
    assert (sim.head().error.code, sim.head().numbered) == ("too_large", 0)


def test_a_long_chain_of_values_needs_no_deep_stack():
    chain = "".join(f'      s{n + 1}: {{value: "{{{{ steps.s{n}.output }}}}"}}\n' for n in range(1200))
    assert simulate(f"  main:\n    steps:\n      s0: {{value: 7}}\n{chain}").output() == {"s1200": 7}


@pytest.mark.parametrize("items", [10, 1000])
def test_a_reply_touches_the_same_few_nodes_however_large_the_run(items):
    sim = simulate('  main: {steps: {each: {role: a, for_each: "{{ input }}", max_parallel: 5}}}', [0] * items)
    request = sim.take()
    before = dict(sim.store["r"].nodes)
    sim.reply(request, 1)
    assert {path for path, state in sim.store["r"].nodes.items() if before.get(path) != state} == {"each/0", "each/5"}


def test_relayed_warnings_leave_room_for_the_engines_own():
    run = team({"role": "a"}).run().run
    for number in range(50):
        run.warn(f"step s: {number}", relayed=True)
    run.warn("undoing s failed")
    assert run.head.warnings[19:] == ("step s: 19", "undoing s failed", "more warnings were left out")


def test_a_plan_that_ran_in_part_says_what_was_not_undone():
    sim = team({"plan": {"role": "boss", "allow": ["a", "b"]}, "undo": {"role": "undoer"}})
    steps = [{"id": "book", "role": "a", "input": 1}, {"id": "pay", "role": "b", "input": 1, "needs": ["book"]}]
    sim.play(boss={"steps": steps}, a=1, b=error())
    assert sim.head().warnings == ("the plan of s ran only in part, so these were not undone: book",)


def test_when_refuses_text():
    sim = team({"role": "a", "when": "{{ 'FALSE' if input else '' }}"})
    assert sim.head().error.code == "expression_error"


def test_gathering_stops_as_soon_as_the_outputs_are_too_large():
    sim = team({"for_each": "{{ [1, 2, 3, 4] }}", "role": "a"})
    sim.play(a="x" * (MAX_PAYLOAD_BYTES * 2 // 5))
    assert sim.head().error.code == "too_large"
    assert "the first 3 items" in sim.head().error.message
