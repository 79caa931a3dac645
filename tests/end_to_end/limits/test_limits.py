"""These tests check limits by observing when handlers start."""

import pytest

from rolemesh.testing import Harness
from tests.support.cluster import write_project
from tests.support.controlled_handlers import SOURCE, JobControl, history
from tests.support.processes import until

MESH = """
name: limited
limits:
  rate: {requests_per_minute: 1200}
  tokens: {tokens_per_minute: 6000}
  calls: {requests_per_day: 2}
  day_tokens: {tokens_per_day: 100}
  money: {usd_per_day: 1}
  three: {concurrency: 3}
  lock: {concurrency: 1}
roles:
  rated: {handler: "handlers:awaited", limits: [rate]}
  also_rated: {handler: "handlers:awaited", limits: [rate]}
  metered: {handler: "handlers:awaited", limits: [{name: tokens, key: "{{ input.key }}", tokens: "{{ input.tokens }}"}]}
  daily: {handler: "handlers:awaited", limits: [{name: calls, key: "{{ input.key }}"}]}
  daily_tokens: {handler: "handlers:awaited", limits: [{name: day_tokens, tokens: 60}]}
  paid: {handler: "handlers:awaited", limits: [money]}
  few: {handler: "handlers:awaited", limits: [three]}
  locked: {handler: "handlers:threaded", retries: 0, concurrency: 2, limits: [{name: lock, key: "{{ input.key }}"}]}
  both:
    handler: handlers:awaited
    limits: [{name: calls, key: "{{ input.key }}"}, {name: lock, key: "{{ input.key }}"}]
workflows:
  locked_briefly: {steps: {a: {role: locked, timeout: 0.2s}}}
"""
ROLES = ["rated", "also_rated", "metered", "daily", "daily_tokens", "paid", "few", "locked", "both"]
WORKFLOWS = "".join(
    f"  {role}: {{steps: {{a: {{role: {role}}}}}}}\n"
    f"  {role}_now: {{steps: {{a: {{role: {role}, queue_timeout: 1s}}}}}}\n"
    for role in ROLES
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("limits")


@pytest.fixture(scope="module")
def client(folder):
    with Harness(write_project(folder, MESH + WORKFLOWS, handlers=SOURCE)) as harness:
        yield harness.client


@pytest.fixture
def control(folder):
    return JobControl(folder)


def refused(run):
    error = run.wait(60).error
    return error is not None and error.code == "queue_timeout"


def test_a_rate_shared_by_two_roles_never_exceeds_rate_plus_burst(client, control):
    runs = [run for role in ("rated", "also_rated") for run in client.submit_many(role, [{"name": "rate"}] * 25)]
    assert {run.result(60)["a"]["attempt"] for run in runs} == {1}
    began = min(run.info().submitted_at for run in runs).timestamp()
    for count, at in enumerate(sorted(start["at"] for start in control.starts("rate")), 1):
        assert count <= 20 + 20 * (at - began) + 0.1


def test_a_request_larger_than_the_burst_runs_on_debt(client):
    assert client.submit("metered", {"name": "t", "key": "debt", "tokens": 5000}).result(60)
    assert refused(client.submit("metered_now", {"name": "t", "key": "debt", "tokens": 1}))


def test_tokens_are_settled_on_the_reported_usage(client):
    for key, reserved, used in [("under", 5000, 1), ("over", 1, 5000)]:
        client.submit("metered", {"name": "t", "key": key, "tokens": reserved, "usage": {"input_tokens": used}}).wait(
            60
        )
    assert client.submit("metered", {"name": "t", "key": "under", "tokens": 1}).result(30)
    assert refused(client.submit("metered_now", {"name": "t", "key": "over", "tokens": 1}))


def test_a_request_for_more_than_a_minute_allows_fails_at_once_and_smaller_ones_move(client):
    large, small = client.submit_many("metered", [{"name": "t", "key": "size", "tokens": n} for n in (6001, 1)])
    assert large.wait(60).error.code == "limit_too_small"
    assert small.result(60)


def test_daily_caps_on_requests_tokens_and_money_hold(client):
    spenders = [
        ("daily", {"key": "day"}),
        ("daily", {"key": "day"}),
        ("daily_tokens", {"usage": {"output_tokens": 10}}),
        ("daily_tokens", {}),
        ("paid", {"usage": {"usd": 0.6}}),
        ("paid", {"usage": {"usd": 0.6}}),
    ]
    for role, job in spenders:
        assert client.submit(role, {"name": "day"} | job).result(60)
    over = [client.submit(f"{role}_now", {"name": "day", "key": "day"}) for role in ("daily", "daily_tokens", "paid")]
    assert [refused(run) for run in over] == [True] * 3


def test_concurrency_holds_and_waiting_holds_no_worker(client, control):
    runs = client.submit_many("few", [{"name": "few", "hold": True}] * 8)
    assert refused(client.submit("few_now", {"name": "few"}))
    until(lambda: len(control.starts("few")) >= 3)
    role = client.status().roles["few"]
    assert (role.running, role.backlog, len(control.starts("few"))) == (3, 5, 3)
    control.release("few")
    assert {run.result(60)["a"]["attempt"] for run in runs} == {1}


def test_a_busy_key_holds_up_no_other_and_its_waiters_go_in_order(client, control):
    holder = client.submit("locked", {"name": "holder", "key": "busy", "hold": True})
    until(lambda: control.starts("holder"))
    waiters = [client.submit("locked", {"name": "line", "key": "busy", "n": n}) for n in range(1, 21)]
    waiters.append(client.submit("locked", {"name": "line", "key": "busy", "n": 0}, priority=9))
    assert client.submit("locked", {"name": "free", "key": "other"}).result(60)
    assert not control.starts("line")
    holder.cancel()
    assert all(run.result(60) for run in waiters)
    assert [start["n"] for start in control.starts("line")] == list(range(21))


def test_a_request_that_concurrency_refuses_has_used_no_quota(client, control):
    holder = client.submit("locked", {"name": "in_the_way", "key": "quota", "hold": True})
    until(lambda: control.starts("in_the_way"))
    job = {"name": "quota", "key": "quota"}
    assert all(map(refused, client.submit_many("both_now", [job] * 3)))
    holder.cancel()
    assert all(run.result(60) for run in client.submit_many("both", [job] * 2))
    assert refused(client.submit("both_now", job))
    assert client.submit("locked", job).result(60)


def test_a_slot_is_held_until_a_timed_out_thread_really_stops(client, control):
    stuck = client.submit("locked_briefly", {"name": "stuck", "key": "slot", "hold": True, "deaf": True})
    assert stuck.wait(60).error.code == "timeout"
    waiter = client.submit("locked", {"name": "next", "key": "slot"})
    assert refused(client.submit("locked_now", {"name": "next", "key": "slot"}))
    assert not history(waiter, "attempt_started")
    control.release("stuck")
    assert waiter.result(60)
