"""These tests check limits of tokens and money by observing the provider's requests."""

import asyncio
import json
import threading

import pytest

from rolemesh.testing import Harness
from tests.support.cluster import write_project
from tests.support.processes import until
from tests.support.provider import Provider, text

LIMITS = {
    "mixed": {"tokens_per_minute": 600_000, "burst": "0.1s"},
    "full": {"tokens_per_minute": 10_000, "burst": "60s"},
    "modest": {"tokens_per_minute": 30_000},
    "returned": {"tokens_per_minute": 6000, "burst": "60s"},
    "capped": {"usd_per_day": 3.5},
    "thrifty": {"usd_per_day": 3.5},
    "dear": {"usd_per_day": 0.5},
}
LONGEST = {"mixed": 100, "full": 3000, "modest": 5000, "returned": 4000, "capped": 1000, "thrifty": 1000, "dear": 1000}
PRICED = {"price": {"input": 0, "output": 1000}}
"""A dollar for a reply of a thousand tokens."""


@pytest.fixture(scope="module")
def provider():
    with Provider() as provider:
        yield provider


@pytest.fixture(scope="module")
def client(provider, tmp_path_factory):
    mesh = {
        "name": "quotas",
        "limits": LIMITS,
        "models": {
            name: {"model": name, "base_url": provider.url, "max_output_tokens": longest, "limits": [name]} | PRICED
            for name, longest in LONGEST.items()
        },
        "roles": {name: {"model": name, "prompt": "Answer.", "retries": 0} for name in LIMITS},
        "workflows": {name: {"steps": {"ask": {"role": name}}} for name in LIMITS},
    }
    with Harness(write_project(tmp_path_factory.mktemp("quotas"), json.dumps(mesh)), live=True) as harness:
        yield harness.client


def calls_to(provider, model):
    return [request for request in provider.requests if request.model == model]


def test_a_large_call_is_not_starved_by_small_ones(client, provider):
    provider.script = lambda _: text("Done.", usage=(200, 100))
    small = client.submit_many("mixed", ["small"] * 10)
    large = client.submit("mixed", "the " * 2000)
    small += client.submit_many("mixed", ["small"] * 40)
    assert all(run.result(60) for run in (large, *small))
    sizes = [len(request.raw) for request in calls_to(provider, "mixed")]
    assert sizes.index(max(sizes)) < 40


def test_a_full_minute_admits_no_more_and_the_wait_holds_no_worker_and_uses_no_attempt(client, provider):
    provider.script = lambda _: text("Done.", usage=(50, 3000))
    runs = client.submit_many("full", ["hello"] * 6)

    def only_waiting():
        role = client.status().roles["full"]
        return sum(run.status() == "succeeded" for run in runs) >= 3 and role.running == 0

    until(only_waiting)
    assert sum(request.tokens for request in calls_to(provider, "full")) == 9150
    assert not any(run.status() == "failed" for run in runs), "with no retries, a used attempt fails the run"
    for run in runs:
        run.cancel()


def test_calls_that_use_little_of_what_they_reserve_overlap_but_never_reserve_more_than_a_minute(client, provider):
    provider.script = lambda _: text("Done.", usage=(10, 10))
    client.submit("modest", "hello").result(60)
    answering = threading.Event()

    async def held(_):
        await asyncio.to_thread(answering.wait, 60)
        return text("Done.", usage=(10, 10))

    provider.script, provider.most_in_flight = held, 0
    runs = client.submit_many("modest", ["hello"] * 12)

    until(lambda: provider.in_flight >= 5 and client.status().roles["modest"].running == 12)
    answering.set()
    assert all(run.result(60) for run in runs)
    assert provider.most_in_flight == 5


def test_a_call_does_not_wait_out_the_minute_for_tokens_that_another_gives_back(client, provider):
    provider.script = lambda _: text("Done.", usage=(10, 10), delay=0.2)
    assert all(run.result(30) for run in client.submit_many("returned", ["hello"] * 3))


def test_calls_in_flight_cannot_together_pass_usd_per_day(client, provider):
    provider.script = lambda _: text("Done.", usage=(10, 1000), delay=0.2)
    runs = client.submit_many("capped", ["hello"] * 8)

    def only_waiting():
        role = client.status().roles["capped"]
        return sum(run.status() == "succeeded" for run in runs) >= 3 and role.running == 0

    until(only_waiting)
    assert len(calls_to(provider, "capped")) == 3
    assert not any(run.status() == "failed" for run in runs)
    for run in runs:
        run.cancel()


def test_money_that_a_call_reserved_and_did_not_use_goes_to_the_next(client, provider):
    provider.script = lambda _: text("Done.", usage=(10, 10), delay=0.2)
    assert all(run.result(30) for run in client.submit_many("thrifty", ["hello"] * 8))


def test_a_call_that_may_cost_more_than_a_day_allows_fails_at_once(client, provider):
    assert client.submit("dear", "hello").wait(60).error.code == "limit_too_small"
    assert not calls_to(provider, "dear")
