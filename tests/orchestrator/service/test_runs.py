"""These tests cover timeouts, cancellation, dead letters and the result cache, on a real store."""

import pytest

from rolemesh.testing import Harness
from rolemesh_protocol.errors import Conflict, NotFound
from tests.support.cluster import write_project
from tests.support.controlled_handlers import SOURCE, JobControl, history, letters_of
from tests.support.processes import until

MESH = """
name: runs
roles:
  work: {handler: "controlled_roles:awaited", retries: 1}
  thread: {handler: "controlled_roles:threaded"}
workflows:
  one: {steps: {a: {role: work}}, output: "{{ steps.a.output }}"}
  two:
    steps:
      first: {role: work, input: "{{ input[0] }}"}
      second: {role: work, needs: [first], input: "{{ input[1] }}"}
  brief: {steps: {a: {role: work, timeout: 0.2s}}}
  impatient: {steps: {a: {role: work, queue_timeout: 0.2s}}}
  due: {deadline: 3s, steps: {child: {workflow: two}}}
  due_later: {deadline: 1h, steps: {a: {role: work}}}
  family: {steps: {each: {workflow: one, for_each: "{{ input }}"}}}
  grandparent: {steps: {child: {workflow: family}}}
  batch: {steps: {each: {role: work, for_each: "{{ input }}", on_error: continue}}}
  nested_batch: {steps: {child: {workflow: batch}}}
  saga:
    steps:
      book: {role: thread, input: "{{ input[0] }}", undo: {role: work, input: "{{ input[1] }}"}}
      pay: {role: work, needs: [book], input: {name: never}}
  cached: {steps: {a: {role: work, cache: 1h}}, output: "{{ steps.a.output }}"}
  stale: {steps: {a: {role: work, on_error: cached}}, output: "{{ steps.a.output }}"}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="module")
def client(folder):
    with Harness(write_project(folder, MESH, controlled_roles=SOURCE)) as harness:
        yield harness.client


@pytest.fixture
def strings(folder):
    return JobControl(folder)


def test_a_timeout_stops_each_attempt_and_ends_in_a_dead_letter(client, strings):
    job = {"name": "slow", "hold": True}
    run = client.submit("brief", job)
    assert run.wait(60).error.code == "timeout"
    (letter,) = letters_of(client, run)
    assert ([attempt.code for attempt in letter.attempts], letter.envelope["payload"]) == (["timeout"] * 2, job)
    until(lambda: len(strings.stops("slow")) == 2)


def test_a_paused_role_finishes_what_runs_and_its_other_tasks_wait_or_reach_queue_timeout(client, strings):
    running = client.submit("one", {"name": "running", "hold": True})
    until(lambda: strings.starts("running"))
    client.pause("work")
    try:
        held = client.submit("brief", {"name": "held"})
        assert client.submit("impatient", {"name": "held"}).wait(60).error.code == "queue_timeout"
        strings.release("running")
        assert running.result(60)
        assert client.status().roles["work"].paused
        assert not strings.starts("held")
    finally:
        client.unpause("work")
    assert held.result(60)


def test_a_deadline_reaches_a_handler_in_a_child_run_and_resume_gives_a_fresh_one(client, strings):
    run = client.submit("due", [{"name": "in_time"}, {"name": "overdue", "hold": True}])
    assert run.wait(60).error.code == "deadline_exceeded"
    until(lambda: len(strings.stops("overdue")) == len(strings.starts("overdue")))
    strings.release("overdue")
    run.resume()
    assert run.result(60)["child"]["second"]["name"] == "overdue"
    assert len(strings.starts("in_time")) == 1


def test_no_retry_is_scheduled_that_cannot_start_before_the_deadline(client):
    run = client.submit("due_later", {"name": "backoff", "fail": "retryable", "after": 7200})
    assert run.wait(60).error.code == "deadline_exceeded"


def test_a_cancellation_reaches_handlers_at_every_depth_and_the_run_can_be_resumed(client, strings):
    run = client.submit("grandparent", [{"name": "deep", "hold": True}] * 3)
    until(lambda: len(strings.starts("deep")) == 3)
    run.cancel()
    assert run.wait(60).status == "cancelled"
    until(lambda: len(strings.stops("deep")) == 3)
    assert not letters_of(client, run)
    strings.release("deep")
    run.resume()
    assert len(run.result(60)["child"]["each"]) == 3


def test_work_that_finishes_in_spite_of_a_cancellation_is_undone(client, strings):
    run = client.submit("saga", [{"name": "book", "hold": True, "deaf": True}, {"name": "unbook", "fail": "permanent"}])
    until(lambda: strings.starts("book"))
    run.cancel()
    strings.release("book")
    assert run.wait(60).status == "cancelled"
    (letter,) = letters_of(client, run)
    assert letter.kind == "undo"
    with pytest.raises(Conflict, match="undoing"):
        run.resume()
    strings.mend("unbook")
    client.redrive(letter.id)
    assert run.wait(60).status == "cancelled"
    assert [step.undone for step in run.steps() if step.path == "book"] == [True]
    assert not strings.starts("never")


def test_redrive_with_a_corrected_input_keeps_what_succeeded(client, strings):
    run = client.submit("two", [{"name": "kept"}, {"name": "typo", "fail": "retryable"}])
    run.wait(60)
    (letter,) = letters_of(client, run)
    assert ["RetryableError" in attempt.traceback for attempt in letter.attempts] == [True, True]
    (resumed,) = client.redrive(letter.id, input={"name": "corrected"})
    assert (resumed.id, resumed.result(60)["second"]["name"]) == (run.id, "corrected")
    assert len(strings.starts("kept")) == 1
    with pytest.raises(NotFound):
        client.redrive(letter.id)


@pytest.mark.parametrize("workflow", ["batch", "nested_batch"])
def test_redriving_an_item_of_a_run_that_succeeded_makes_a_fork(client, strings, workflow):
    run = client.submit(workflow, [{"name": f"{workflow}_good"}, {"name": workflow, "fail": "permanent"}])
    before = run.result(60)
    strings.mend(workflow)
    (fork,) = client.redrive(letters_of(client, run)[0].id)
    output = fork.result(60)
    assert output.get("child", output)["each"][1]["name"] == workflow
    assert (fork.info().forked_from, run.result(60)) == (run.id, before)
    assert len(strings.starts(f"{workflow}_good")) == 1
    assert not letters_of(client, run)


def test_a_dead_letter_in_a_child_run_is_redriven_through_its_root(client):
    run = client.submit("grandparent", [{"name": "inner", "fail": "permanent"}])
    assert run.wait(60).status == "failed"
    (resumed,) = client.redrive(letters_of(client, run)[0].id, input={"name": "fixed"})
    assert (resumed.id, resumed.result(60)["child"]["each"][0]["name"]) == (run.id, "fixed")


def test_discard_closes_the_letter_and_leaves_the_run(client):
    run = client.submit("one", {"name": "hopeless", "fail": "permanent"})
    before = run.wait(60)
    client.discard(letters_of(client, run)[0].id)
    assert (letters_of(client, run), run.info()) == ([], before)


def test_identical_tasks_in_flight_run_once_and_later_ones_hit_the_cache(client, strings):
    job = {"name": "same", "hold": True}
    runs = client.submit_many("cached", [job] * 10)
    until(lambda: strings.starts("same") and history(runs[-1], "task_ready"))
    strings.release("same")
    assert all(run.result(60) for run in runs)
    run = client.submit("cached", job)
    assert run.result(60) == runs[0].result(60)
    assert len(strings.starts("same")) == 1
    client.submit("cached", job | {"other": 1}).result(60)
    assert len(strings.starts("same")) == 2


def test_when_the_one_in_flight_is_cancelled_another_takes_its_place(client, strings):
    first, second = client.submit_many("cached", [{"name": "flight", "hold": True}] * 2)
    until(lambda: strings.starts("flight"))
    first.cancel()
    until(lambda: len(strings.starts("flight")) == 2)
    strings.release("flight")
    assert second.result(60)


def test_on_error_cached_gives_the_last_result_marked_as_stale(client, strings, folder):
    job = {"name": "flaky", "fail": "permanent"}
    assert client.submit("stale", job).wait(60).error.code == "handler_error"
    strings.mend("flaky")
    good = client.submit("stale", job).result(60)
    (folder / "mended-flaky").unlink()
    run = client.submit("stale", job).wait(60)
    assert (run.output, ["stale" in warning for warning in run.warnings]) == (good, [True])
