"""These tests cover the parts of dispatch that need no store."""

import random
from collections import Counter

from rolemesh_orchestrator.service.dispatch.breaker import CircuitBreaker
from rolemesh_orchestrator.service.dispatch.dispatcher import Dispatcher
from rolemesh_orchestrator.service.dispatch.limit_queues import LimitQueues
from rolemesh_orchestrator.service.dispatch.priority_queue import PriorityQueue
from rolemesh_protocol.dispatch.tickets import LimitNeed, Ticket
from rolemesh_protocol.mesh import model
from rolemesh_protocol.messages.result import AttemptError
from rolemesh_protocol.runs.records import WorkerInfo

DOWN = AttemptError(code="handler_error", message="down", retryable=True)


def ticket(number, *keys, priority=5, **fields):
    return Ticket(
        f"r.{number}", "work", (-priority, 0, number), tuple(LimitNeed("lock", key) for key in keys), **fields
    )


def numbers(tickets):
    return [ticket.rank[2] for ticket in tickets]


def dispatcher(capacity, tickets, *, admit=None, breaker=None, paused=()):
    made = Dispatcher({"lock": model.Limit(concurrency=1)}, {"work": breaker} if breaker else {}, admit)
    worker = WorkerInfo(id="w", role="work", host="h", pid=1, started_at=0, capacity=capacity, revision="")
    made.set_workers([worker], frozenset(paused))
    for each in tickets:
        made.add(each)
    return made


def test_a_priority_queue_agrees_with_a_sorted_list():
    chance, queue, expected = random.Random(1), PriorityQueue(), {}
    for _ in range(5000):
        one = ticket(chance.randrange(200), priority=chance.randrange(3))
        if (roll := chance.random()) < 0.5:
            queue.add(one)
            expected[one.task] = one
        elif roll < 0.95:
            queue.discard(one.task)
            expected.pop(one.task, None)
        else:
            first = sorted(expected.values(), key=lambda ticket: ticket.rank)[:2]
            assert queue.take(2) == [expected.pop(each.task) for each in first]
        assert len(queue) == len(expected)


def test_a_limit_queue_releases_when_due_or_woken_and_goes_when_empty():
    queues = LimitQueues()
    for number, bucket in [(2, "a"), (1, "a"), (3, "b")]:
        queues.add(ticket(number), [bucket], {bucket: 2}, 0)
    assert (queues.ahead_of(ticket(2), "abc"), list(queues.release_due(1.9))) == (["a"], [])
    queues.wake(["b"], 1)
    assert numbers(queues.release_due(1)) == [3]
    queues.remove("r.2")
    assert numbers(queues.release_due(2)) == [1]
    assert (list(queues.release_due(10)), queues.next_due()) == ([], float("inf"))


def test_a_ticket_that_keeps_switching_buckets_keeps_its_place_at_all_of_them():
    queues = LimitQueues()
    for now, bucket in enumerate("abab"):
        assert not queues.is_starving("r.1")
        list(queues.release_due(now))
        queues.add(ticket(1), "ab", {bucket: 0.1}, now)
    assert queues.ahead_of(ticket(2), "ab") == ["a", "b"]


def test_only_different_tasks_in_a_row_open_a_breaker():
    breaker = CircuitBreaker(model.BreakerPolicy())
    for error, first in [(DOWN, True)] * 9 + [(DOWN, False)] * 50 + [(None, True)] + [(DOWN, True)] * 9:
        breaker.record(error, first=first, now=0)
    assert breaker.allows(0) == "all"
    breaker.record(DOWN, first=True, now=0)
    assert [breaker.allows(now) for now in (0, 1, 120)] == ["none", "probe", "all"]


def test_a_low_success_rate_opens_a_breaker_and_one_lucky_probe_does_not_close_it():
    breaker = CircuitBreaker(model.BreakerPolicy(min_success_rate=0.8, window=10))
    for error in [None, DOWN] * 5:
        assert breaker.state is None
        breaker.record(error, first=True, now=0)
    for error in [None, DOWN, None, None, None]:
        assert "5 of the last 10" in breaker.state.reason
        breaker.record(error, first=True, now=1)
    assert breaker.state is None


def test_tasks_are_offered_only_into_room_by_priority_and_then_age():
    tickets = [ticket(1), ticket(2), ticket(3, priority=9)]
    assert dispatcher(2, tickets, paused=["work"]).choose(0) == []
    dispatch = dispatcher(2, tickets)
    assert (numbers(dispatch.choose(0)), dispatch.choose(0)) == ([3, 1], [])
    dispatch.claimed(tickets[0], 0)
    assert numbers(dispatch.overdue(1, 6)) == [3]
    dispatch.remove(tickets[0], 6)
    assert numbers(dispatch.choose(6)) == [2]


def test_an_open_breaker_probes_with_one_untried_task():
    breaker = CircuitBreaker(model.BreakerPolicy(failures=1))
    breaker.record(DOWN, first=True, now=0)
    dispatch = dispatcher(8, [ticket(1, failures=1), ticket(2), ticket(3)], breaker=breaker)
    assert [numbers(dispatch.choose(now)) for now in (0, 1, 1.1)] == [[], [2], []]


def test_a_task_that_must_run_alone_has_its_role_to_itself():
    tickets = [ticket(1), ticket(2, alone=True), ticket(3)]
    dispatch = dispatcher(8, tickets)
    for each in tickets:
        assert dispatch.choose(0) == [each]
        dispatch.remove(each, 0)


def test_tasks_that_each_need_several_locks_all_run_and_never_share_one():
    chance, held, running, now = random.Random(2), Counter(), [], 0.0

    def admit(promised, candidates):
        taken = {bucket for bucket, count in held.items() if count} | {n["bucket"] for ns in promised for n in ns}
        verdicts = []
        for needs in candidates:
            verdicts.append({need["bucket"]: 0.25 for need in needs if need["bucket"] in taken})
            taken |= {need["bucket"] for need in needs if not verdicts[-1] or need.get("insist")}
        return verdicts

    tickets = [ticket(n, *chance.sample("abcde", chance.randint(1, 3))) for n in range(200)]
    dispatch, done = dispatcher(4, tickets, admit=admit), []
    while len(done) < len(tickets):
        now += 0.05
        assert now < 100
        for each in dispatch.choose(now):
            dispatch.claimed(each, now)
            held.update(need.bucket for need in each.needs)
            running.append(each)
        assert max(held.values()) <= 1
        if running:
            done.append(each := running.pop(chance.randrange(len(running))))
            held.subtract(need.bucket for need in each.needs)
            dispatch.remove(each, now)
    assert sorted(numbers(done)) == list(range(200))
