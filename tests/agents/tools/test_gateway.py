"""The rules for calling Python tools, through a running mesh."""

import asyncio
import threading
from typing import Any

import pytest

from rolemesh import CallFailed, Conflict, Context, RetryableError
from tests.support.live_mesh import calling, live_mesh, questions, told
from tests.support.provider import call

MESH = """
    name: toolbox
    limits:
      lock: {concurrency: 1}
    models:
      main: {model: main, base_url: URL}
    tools:
      meet: {handler: "t:meet", effect: read}
      locked: {handler: "t:locked", effect: read, limits: [lock]}
      hang: {handler: "t:hang", effect: read, timeout: 0.1s}
      hang_sync: {handler: "t:hang_sync", effect: read, timeout: 0.1s}
      hang_writing: {handler: "t:hang", approval: none, timeout: 0.1s}
      keyed: {handler: "t:keyed", effect: idempotent, approval: none}
      wrong: {handler: "t:wrong", effect: read}
      pay: {handler: "t:pay", approval: {when: "{{ args.amount > 50 }}"}}
      hurried: {handler: "t:pay", approval: {expires: 0.1s}}
      secret: {handler: "t:pay", approval: none}
    roles:
      agent:
        model: main
        prompt: Work.
        concurrency: 1
        tools: [meet, locked, hang, hang_sync, hang_writing, keyed, wrong, pay, hurried]
      gatherer: {handler: "r:gather", tools: [pay], max_tool_calls: 4}
      drifter: {handler: "r:drift", tools: [pay], timeout: 8s}  # A recorded write is awaited for a quarter of this.
"""
SEEN = []
MEETING = threading.Barrier(20)
LET_GO = threading.Event()


def meet():
    MEETING.wait(30)
    return "met"


async def locked():
    SEEN.append("in")
    await asyncio.sleep(0.02)
    SEEN.append("out")


async def hang():
    SEEN.append("hang")
    await asyncio.Event().wait()


def hang_sync():
    LET_GO.wait(60)


async def keyed(ctx: Context):
    SEEN.append((ctx.idempotency_key, ctx.metadata))
    if len(SEEN) == 1:
        raise RetryableError("not yet")


def wrong() -> int:
    return "seven"


async def pay(amount: int):
    await asyncio.sleep(0.05)
    SEEN.append(amount)
    return amount


async def gather(wanted, ctx):
    async def catching(name, amount):
        try:
            return await ctx.tool(name, amount=amount)
        except CallFailed as failure:
            return failure.code
        except BaseException:  # noqa: BLE001 - what a careless handler does
            return "swallowed"

    return await asyncio.gather(*(catching(*one) for one in wanted), return_exceptions=True)


async def drift(_, ctx) -> Any:
    paid = await ctx.tool("pay", amount=len(SEEN) + 1)
    if ctx.attempt == 1 and paid == 1:
        raise RetryableError("once more")
    return paid


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    tools = {tool.__name__: tool for tool in (meet, locked, hang, hang_sync, keyed, wrong, pay)}
    tools |= {"hang_writing": hang, "hurried": pay, "secret": pay}
    handlers = {"gatherer": gather, "drifter": drift}
    with live_mesh(tmp_path_factory.mktemp("toolbox"), MESH, tools=tools, handlers=handlers) as mesh:
        yield mesh


@pytest.fixture
def mesh(running):
    SEEN.clear()
    return running


def results(mesh, *made, **options):
    requests = mesh.script(calling(*made))
    assert mesh.call("agent", "Go.", **options).output == "Done."
    return told(requests[-1])


def test_parallel_calls_of_a_sync_tool_all_run_at_once(mesh):
    assert ["\nmet\n" in result for result in results(mesh, *[call("meet")] * 20)] == [True] * 20


def test_a_limit_of_one_puts_them_in_a_row(mesh):
    results(mesh, *[call("locked")] * 3)
    assert SEEN == ["in", "out"] * 3


@pytest.mark.parametrize("tool", ["hang", "hang_sync"])
def test_the_model_is_told_of_a_timeout(mesh, tool):
    LET_GO.clear()
    try:
        assert "past its timeout" in results(mesh, call(tool))[0]
    finally:
        LET_GO.set()


def test_a_write_that_timed_out_is_not_tried_again_without_a_person(mesh):
    mesh.script(calling(call("hang_writing")))
    run = mesh.start("agent")
    mesh.client.reject(questions(mesh.client, run)[0].id)
    assert (run.wait(60).error.code, SEEN) == ("outcome_unknown", ["hang"])


def test_a_tool_gets_a_hidden_ctx_with_a_key_for_that_one_call(mesh):
    results(mesh, call("keyed"), call("keyed"), metadata={"user": 7})
    keys = [key for key, metadata in SEEN if metadata == {"user": 7}]
    assert (len(keys), len(set(keys)), keys[2]) == (3, 2, keys[0])
    assert b"ctx" not in mesh.provider.requests[0].raw


def test_an_invalid_result_an_unlisted_tool_and_an_expired_approval_reach_the_model(mesh):
    invalid, unlisted, expired = results(
        mesh, call("wrong"), call("secret", {"amount": 1}), call("hurried", {"amount": 1})
    )
    assert "its result is not valid" in invalid
    assert "no such tool" in unlisted
    assert "nobody approved" in expired
    assert SEEN == []


def test_a_handler_that_gathers_and_catches_everything_resumes_after_an_approval(mesh):
    run = mesh.start("gatherer", [["pay", 1], ["pay", 100], ["pay", 2], ["secret", 3]])
    [question] = questions(mesh.client, run)
    assert (question.arguments, sorted(SEEN)) == ({"amount": 100}, [1, 2])
    for _ in range(2):
        mesh.client.approve(question.id)
    with pytest.raises(Conflict):
        mesh.client.reject(question.id)
    assert run.result(60)["output"] == [1, 100, 2, "not_permitted"]
    assert sorted(SEEN) == [1, 2, 100]


def test_a_handler_cannot_catch_its_way_past_max_tool_calls(mesh):
    assert mesh.failure("gatherer", [["pay", 1]] * 6).code == "too_many_calls"
    assert len(SEEN) <= 4


def test_a_retry_that_would_write_otherwise_is_a_dead_letter_until_it_is_redriven(mesh):
    run = mesh.start("drifter")
    assert (run.wait(60).error.code, SEEN) == ("journal_mismatch", [1])
    [letter] = mesh.client.dead_letters(role="drifter")
    mesh.client.redrive(letter.id, repeat_writes=True)
    assert (run.result(60)["output"], SEEN) == (2, [1, 2])
