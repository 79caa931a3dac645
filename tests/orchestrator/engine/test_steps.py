"""What each kind of step and modifier does."""

import pytest

from rolemesh_orchestrator.engine import tree as run_module
from rolemesh_orchestrator.engine.nodes import for_each as fanout
from rolemesh_protocol.messages.result import Result
from tests.orchestrator.engine.simulator import Simulator, error, team

ROLES = """
name: test
roles:
  a: {handler: x:y}
  b: {handler: x:y}
workflows:
"""


def world_of(workflows, value=None):
    world = Simulator(ROLES + workflows)
    world.submit("main", value)
    return world


def test_a_skipped_step_skips_its_dependents_unless_they_say_otherwise():
    world = world_of("""
  main:
    steps:
      yes_: {value: 1}
      no_: {value: 2, when: "{{ false }}"}
      all: {value: 3, needs: [yes_, no_]}
      any: {value: 4, needs: [yes_, no_], run_if: any_succeeded}
      none: {value: 5, needs: [no_], run_if: any_succeeded}
      always: {value: "{{ steps.no_.status }}", run_if: always}
""")
    assert world.output() == {"all": None, "any": 4, "none": None, "always": "skipped"}


def test_reading_a_skipped_output_fails_and_names_the_step():
    world = world_of("""
  main:
    steps:
      first: {value: 2, when: "{{ false }}"}
      second: {value: "{{ steps.first.output }}", run_if: always}
""")
    failure = world.head().error
    assert (failure.code, failure.step) == ("expression_error", "second")
    assert "skipped" in failure.message


def test_for_each_keeps_to_max_parallel_and_to_the_order_of_its_items():
    world = world_of("  main: {steps: {each: {role: a, for_each: [1, 2, 3], max_parallel: 2}}}")
    first, second = world.take(), world.take()
    assert not world.ready
    world.reply(second, "two")
    world.reply(world.take(), "three")
    world.reply(first, "one")
    assert world.output() == {"each": ["one", "two", "three"]}


def test_for_each_over_something_else_than_a_list_says_so():
    world = world_of('  main: {steps: {each: {role: a, for_each: "{{ input }}"}}}', "abc")
    assert world.head().error.message == 'for_each needs a list, and got "abc"'


def test_a_continued_item_is_null_and_listed_and_a_dead_letter():
    world = world_of("""
  main:
    steps:
      each: {role: a, for_each: [1, 2], on_error: continue}
    output: "{{ [steps.each.output, steps.each.errors] }}"
""")
    world.finish(lambda request: error("odd") if request.payload == 1 else "even")
    assert world.output() == [[None, "even"], [{"index": 0, "code": "handler_error", "message": "odd"}]]
    assert [letter.path for letter in world.letters.values()] == ["each/0/try"]


def test_a_failure_that_a_fallback_answers_is_no_dead_letter():
    world = world_of("""
  main:
    steps:
      value: {role: a, on_error: {use: "{{ error.message }}"}}
      other: {role: a, on_error: {role: b}}
""")
    world.finish(lambda request: error("down") if request.receiver == "a" else "spare")
    assert (world.output(), world.letters) == ({"value": "down", "other": "spare"}, {})


def test_a_stale_result_is_marked_and_without_one_the_task_is_a_dead_letter():
    world = world_of("""
  main:
    steps:
      ask: {role: a, on_error: cached}
    output: "{{ [steps.ask.output, steps.ask.stale] }}"
""")
    world.finish(lambda _: "fresh")
    world.submit("main", None, "again")
    world.submit("main", "new input", "other")
    world.finish(lambda _: error("down"))
    assert (world.output(), world.output("again")) == (["fresh", False], ["fresh", True])
    assert "stale" in world.head("again").warnings[0]
    assert (world.head("other").error.message, list(world.letters)) == ("down", ["other.1"])


def test_expressions_see_a_results_notes():
    world = world_of("""
  main:
    steps:
      ask: {role: a}
    output: "{{ [steps.ask.confidence, steps.ask.summary, steps.ask.evidence] }}"
""")
    world.finish(lambda _: Result(1, confidence=0, summary="short", evidence=[{"source": "s"}]))
    assert world.output() == [0, "short", [{"source": "s"}]]


def test_a_workflow_that_calls_itself_ends_at_the_depth_limit():
    world = world_of("  main: {steps: {again: {workflow: main}}}")
    world.finish(None)
    assert (world.head().error.code, len(world.store)) == ("depth_exceeded", 11)


def test_a_run_may_not_have_more_tasks_than_the_bound(monkeypatch):
    monkeypatch.setattr(run_module, "MAX_TASKS", 3)
    world = world_of("  main: {steps: {each: {role: a, for_each: [1, 2, 3, 4]}}}")
    assert (world.head().error.code, world.ready) == ("too_large", {})


def test_too_many_items_are_refused_before_any_task_starts():
    world = world_of('  main: {steps: {each: {role: a, for_each: "{{ input }}"}}}', [0] * 100_001)
    assert (world.head().error.code, world.head().numbered) == ("too_large", 0)


def test_a_long_chain_of_values_needs_no_deep_stack():
    chain = "".join(f'      s{n + 1}: {{value: "{{{{ steps.s{n}.output }}}}"}}\n' for n in range(1200))
    assert world_of(f"  main:\n    steps:\n      s0: {{value: 7}}\n{chain}").output() == {"s1200": 7}


@pytest.mark.parametrize("items", [10, 1000])
def test_a_reply_touches_the_same_few_nodes_however_large_the_run(items):
    world = world_of('  main: {steps: {each: {role: a, for_each: "{{ input }}", max_parallel: 5}}}', [0] * items)
    request = world.take()
    before = dict(world.store["r"].nodes)
    world.reply(request, 1)
    assert {path for path, state in world.store["r"].nodes.items() if before.get(path) != state} == {"each/0", "each/5"}


def test_relayed_warnings_leave_room_for_the_engines_own():
    run = team({"role": "a"}).run().run
    for number in range(50):
        run.warn(f"step s: {number}", relayed=True)
    run.warn("undoing s failed")
    assert run.head.warnings[19:] == ("step s: 19", "undoing s failed", "more warnings were left out")


def test_a_plan_that_ran_in_part_says_what_was_not_undone():
    world = team({"plan": {"role": "boss", "allow": ["a", "b"]}, "undo": {"role": "undoer"}})
    steps = [{"id": "book", "role": "a", "input": 1}, {"id": "pay", "role": "b", "input": 1, "needs": ["book"]}]
    world.play(boss={"steps": steps}, a=1, b=error())
    assert world.head().warnings == ("the plan of s ran only in part, so these were not undone: book",)


def test_when_refuses_text():
    world = team({"role": "a", "when": "{{ 'FALSE' if input else '' }}"})
    assert world.head().error.code == "expression_error"


def test_gathering_stops_as_soon_as_the_outputs_are_too_large(monkeypatch):
    monkeypatch.setattr(fanout, "MAX_PAYLOAD_BYTES", 25)
    world = team({"for_each": "{{ [1, 2, 3, 4] }}", "value": "ten bytes{{ item }}"})
    assert world.head().error.code == "too_large"
    assert "the first 3 items" in world.head().error.message
