"""Retries, clocks, lost workers, undo and redrive."""

import pytest

from rolemesh_orchestrator.engine import commands
from rolemesh_orchestrator.engine.tasks import transitions
from rolemesh_protocol.errors import Conflict
from rolemesh_protocol.inbox import events
from rolemesh_protocol.runs.states import Status
from tests.orchestrator.engine.simulator import Simulator, error

MESH = """
name: test
roles:
  a: {handler: x:y, timeout: 10s}
  undoer: {handler: x:y}
workflows:
  one: {steps: {only: {role: a}}}
  hurried: {deadline: 20s, steps: {only: {role: a}}}
  impatient: {steps: {only: {role: a, queue_timeout: 5s}}}
  parent: {deadline: 20s, steps: {below: {workflow: one, on_error: {use: 0}}}}
  pair:
    steps:
      left: {role: a, input: left}
      right: {role: a, input: right}
      after: {role: a, needs: [right], input: 1}
  items:
    steps:
      each: {role: a, for_each: [1, 2], on_error: continue}
      total: {value: "{{ steps.each.output }}"}
  saga:
    steps:
      first: {role: a, input: 1, undo: {role: undoer}}
      second: {role: a, input: 2, needs: [first], undo: {role: undoer, input: "{{ steps.second.output }}"}}
      third: {role: a, input: 3, needs: [second]}
"""


def world_of(workflow):
    world = Simulator(MESH)
    world.submit(workflow)
    return world


def test_a_task_cannot_move_back_from_success():
    with pytest.raises(transitions.IllegalTransition):
        transitions.check(Status.SUCCEEDED, Status.RUNNING)


def test_retries_back_off_with_jitter_and_keep_one_idempotency_key():
    world = world_of("one")
    world.submit("one", run_id="s")
    requests = world.finish(lambda _: error(retryable=True, traceback="here"))
    own = [request for request in requests if request.run_id == "r"]
    assert [request.attempt for request in own] == [1, 2, 3]
    assert len({request.idempotency_key for request in own}) == 1
    assert 0.5 <= own[1].timestamp - own[0].timestamp <= 1 <= own[2].timestamp - own[1].timestamp <= 2
    assert len({request.timestamp for request in requests if request.attempt == 2}) == 2
    assert [(a.attempt, a.traceback) for a in world.letters["r.1"].attempts] == [(1, "here"), (2, "here"), (3, "here")]


def test_a_retry_waits_as_long_as_the_handler_asks():
    world = world_of("one")
    world.reply(world.take(), error(retryable=True, after=90))
    assert 90 <= world.timers()[0] - world.now <= 99


def test_no_retry_is_scheduled_past_the_deadline():
    world = world_of("hurried")
    world.reply(world.take(), error("busy", retryable=True, after=30))
    assert world.head().error.code == "deadline_exceeded"
    assert "busy" in world.head().error.message


def test_the_deadline_travels_in_the_envelope_and_stops_a_running_task():
    world = world_of("hurried")
    request = world.take()
    assert request.deadline == world.now + 20
    world.wait(20)
    assert world.asked[commands.StopAttempt] == {request.msg_id}
    world.wait(3)
    assert world.asked[commands.RevokeLease] == {request.msg_id}
    world.lose(request, died=False)
    assert (world.head().error.code, world.head().error.step) == ("deadline_exceeded", "only")


def test_on_error_cannot_outlive_the_deadline_that_a_child_inherits():
    world = world_of("parent")
    world.deliver()
    assert world.head("r~1").deadline == world.head().deadline
    world.wait(20)
    world.finish(None)
    assert world.head().error.code == "deadline_exceeded"


def test_queue_timeout_covers_an_offer_that_nobody_claims():
    world = world_of("impatient")
    request = world.offer("r.1")
    world.wait(5)
    assert world.asked[commands.WithdrawOffer] == {request.msg_id}
    world.give_back(request.msg_id)
    assert world.letters["r.1"].code == "queue_timeout"


def test_losing_workers_and_handing_back_use_no_retries():
    world = world_of("one")
    requests = []
    for _ in range(6):
        requests.append(world.take())
        world.lose(requests[-1])
        world.give_back(world.take().msg_id, "draining")
    assert [request.isolate for request in requests] == [False, False, True, True, True, True]
    assert world.ready["r.1"].alone
    assert len(world.finish(lambda _: error(retryable=True))) == 3


def test_a_task_that_is_alone_in_three_dying_processes_is_given_up():
    world = world_of("one")
    world.lose(world.take(), alone=True)
    world.finish(lambda _: error(code="worker_lost"))
    assert (world.letters["r.1"].code, len(world.letters["r.1"].attempts)) == ("worker_lost", 3)


def test_started_after_finished_changes_nothing():
    world = world_of("one")
    request = world.offer("r.1")
    world.running[request.msg_id] = request
    world.reply(request, "done")
    world.tell(events.Started(offer=request.msg_id, worker="w"))
    assert world.statuses() == {"": "succeeded", "only": "succeeded"}


def test_after_a_failure_running_tasks_are_kept_and_nothing_new_starts():
    world = world_of("pair")
    left, right = world.take(), world.take()
    world.reply(left, error())
    assert world.head().status == "running"
    world.reply(right, "kept")
    assert world.statuses() == {"": "failed", "left": "failed", "right": "succeeded", "after": "cancelled"}
    world.resume(letters=["r.1"], input="corrected")
    again = world.finish(lambda request: request.payload)
    assert world.output() == {"left": "corrected", "after": 1}
    assert [request.step for request in again] == ["left", "after"]
    assert again[0].idempotency_key != left.idempotency_key


def test_redriving_an_item_of_a_run_that_succeeded_forks_it():
    world = world_of("items")
    failed, _ = world.finish(lambda request: error() if request.payload == 1 else "two")
    fork = world.resume(letters=[failed.task_id])
    (again,) = world.finish(lambda _: "one")
    assert (world.output(), world.output(fork)) == ({"total": [None, "two"]}, {"total": ["one", "two"]})
    assert (again.idempotency_key, world.letters) == (failed.idempotency_key, {})


def test_undo_runs_in_reverse_and_undone_steps_run_again_with_new_keys():
    world = world_of("saga")
    before = world.finish(lambda request: error() if request.payload == 3 else f"did {request.payload}")
    assert [(r.receiver, r.step, r.payload) for r in before[3:]] == [
        ("undoer", "second", "did 2"),
        ("undoer", "first", "did 1"),
    ]
    world.resume(letters=["r.3"], input="corrected")
    after = world.finish(lambda _: "ok")
    assert [request.payload for request in after] == [1, 2, "corrected"]
    assert not {r.idempotency_key for r in before} & {r.idempotency_key for r in after}
    assert not world.letters


def test_a_failed_undo_must_be_settled_before_the_run_resumes():
    world = world_of("saga")
    world.finish(lambda request: error() if request.payload in (3, "did 2") else f"did {request.payload}")
    (undo,) = (letter for letter in world.letters.values() if letter.kind == "undo")
    with pytest.raises(Conflict, match=undo.id):
        world.resume()
    world.resume(letters=[undo.id])
    assert [request.payload for request in world.finish(lambda _: None)] == ["did 2"]
    assert (world.head().status, world.head().warnings, list(world.letters)) == ("failed", (), ["r.3"])


def test_only_a_run_that_has_ended_can_be_resumed():
    with pytest.raises(Conflict, match="still queued"):
        world_of("one").resume()
