"""Budgets hold by the provider's own count, and what was used is reported."""

import pytest

from tests.support.live_mesh import live_mesh
from tests.support.provider import broken, in_turn, text

MESH = """
    name: budgets
    models:
      main: {model: main, base_url: URL, max_output_tokens: 900, price: {input: 1, output: 1}}
    roles:
      writer: {model: main, prompt: Write., concurrency: 50}
      counted: {model: main, prompt: Write.}
    workflows:
      tokens:
        budget: {tokens: 10000}
        steps:
          each: {role: writer, for_each: "{{ input }}", max_parallel: 50, on_error: continue}
      usd:
        budget: {usd: 0.01}
        steps:
          each: {role: writer, for_each: "{{ input }}", max_parallel: 50, on_error: continue}
      children:
        budget: {tokens: 10000}
        steps:
          each: {workflow: child, for_each: "{{ input }}", max_parallel: 50, on_error: continue}
      child:
        steps:
          only: {role: writer}
      tight:
        budget: {tokens: 1500}
        steps:
          each: {role: writer, for_each: "{{ input }}", max_parallel: 1}
      pair:
        steps:
          each: {role: counted, for_each: "{{ input }}"}
"""
THOUSAND = text("Words.", usage=(100, 900), delay=0.05)


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    with live_mesh(tmp_path_factory.mktemp("budgets"), MESH) as running:
        yield running


@pytest.mark.parametrize("workflow", ["tokens", "usd", "children"])
def test_fifty_tasks_share_a_budget_that_fits_ten(mesh, workflow):
    mesh.script(lambda _: THOUSAND)
    run = mesh.client.submit(workflow, [f"Write a short and friendly note about topic {n}. " * 3 for n in range(50)])
    ended = run.wait(60)
    assert 9 <= sum(output is not None for output in ended.output["each"]) <= 10
    assert ended.usage.tokens == mesh.provider.tokens <= 10_000
    assert ended.usage.usd == pytest.approx(mesh.provider.tokens / 1e6)
    assert {step.error.code for step in run.steps() if step.error} == {"budget_exceeded"}
    family = [run, *(mesh.client.get(step.child) for step in run.steps() if step.child)]
    assert [event.type for member in family for event in member.events()].count("budget_warning") == 1
    assert any("80% of the budget" in warning for warning in ended.warnings)


def test_a_raised_budget_resumes_the_run_and_pays_for_nothing_twice(mesh):
    requests = mesh.script(lambda _: THOUSAND)
    run = mesh.client.submit("tight", ["a", "b", "c"])
    assert f"rolemesh runs resume {run.id} --tokens" in run.wait(60).error.message
    run.resume(tokens=4000)
    assert run.result(60) == {"each": ["Words."] * 3}
    assert (len(requests), run.info().usage.tokens) == (3, 3000)


def test_a_lost_call_counts_as_spent(mesh):
    requests = mesh.script(in_turn(broken(), THOUSAND))
    run = mesh.client.submit("tight", ["a"]).wait(60)
    assert (run.error.code, run.usage.output_tokens, len(requests)) == ("budget_exceeded", 900, 1)


def test_usage_appears_for_each_task_role_and_run(mesh):
    mesh.script(lambda _: THOUSAND)
    run = mesh.client.submit("pair", ["a", "b"])
    usage = run.wait(60).usage
    assert (usage.input_tokens, usage.output_tokens, usage.usd) == (200, 1800, pytest.approx(0.002))
    assert [step.usage.tokens for step in run.steps() if step.role] == [1000, 1000]
    assert mesh.client.status().roles["counted"].usage == usage


def test_a_model_call_event_has_the_number_of_its_journal_entry(mesh):
    mesh.script(in_turn(broken(), text(" "), THOUSAND))
    run = mesh.start("writer")
    run.result(60)
    lost, *answered = [event.details.get("call") for event in run.events() if event.type == "model_call"]
    replies = {entry.number: entry.result["text"] for entry in run.journal("writer")}
    assert lost is None
    assert [replies[number] for number in answered] == [" ", "Words."]
