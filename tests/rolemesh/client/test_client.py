"""Client and AsyncClient, against the real orchestrator and store: directly, and through a real API server."""

import asyncio
import json
import pickle
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from textwrap import dedent

import pytest
import structlog

from rolemesh import AsyncClient, Client, Conflict, InvalidInput, NotFound, Overloaded, RunFailed, TooLarge, Unavailable
from rolemesh.testing import Harness
from tests.support.cluster import write_project
from tests.support.over_http import TOKEN, api_server
from tests.support.processes import until

MESH = """
    name: clients
    max_backlog: 600
    roles:
      echo: {handler: "roles:echo"}
    workflows:
      echo:
        steps:
          only: {role: echo}
        output: "{{ steps.only.output }}"
      constant:
        steps:
          only: {value: 1}
"""
ROLES = """
    from rolemesh import PermanentError

    async def echo(value, ctx):
        if value == "fail":
            raise PermanentError("as asked")
        return ctx.metadata if value == "metadata" else value
"""


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    mesh_file = write_project(tmp_path_factory.mktemp("clients"), MESH, roles=ROLES)
    with structlog.testing.capture_logs(), Harness(mesh_file) as harness:
        until(lambda: harness.client.status().leader)
        yield harness


@pytest.fixture(scope="module", params=["redis", pytest.param("http", marks=pytest.mark.slow)])
def address(request, mesh):
    """The arguments of a client."""
    if request.param == "redis":
        yield {"mesh": "clients", "redis_url": mesh.redis_url}
    else:
        with api_server("clients", mesh.redis_url) as url:
            yield {"url": url, "token": TOKEN}


@pytest.fixture
def client(address):
    with Client(**address) as client:
        yield client
        client.unpause("echo")


def test_the_same_id_gives_the_same_run_and_another_input_conflicts(address, client):
    id = f"ticket-{next(iter(address))}"
    first = client.submit("echo", {"a": 1, "b": 2}, id=id)
    ended = first.wait(60)
    assert client.submit("echo", {"b": 2, "a": 1}, id=id).info() == client.get(id).info() == ended
    for workflow, value in (("echo", {"a": 2}), ("constant", {"a": 1, "b": 2})):
        with pytest.raises(Conflict, match=id):
            client.submit(workflow, value, id=id)


def test_a_timeout_does_not_cancel(client):
    client.pause("echo")
    run = client.submit("echo", 7)
    with pytest.raises(TimeoutError, match=run.id):
        run.result(timeout=0.05)
    client.unpause("echo")
    assert run.result(60) == run.result(timeout=0) == 7


def test_a_cancelled_run_raises_and_can_be_resumed(client):
    client.pause("echo")
    run = client.submit("echo", 7)
    run.cancel()
    with pytest.raises(RunFailed) as caught:
        run.result(60)
    assert caught.value.code == "cancelled"
    client.unpause("echo")
    run.resume()
    assert run.result(60) == 7
    with pytest.raises(Conflict):
        run.resume()


def test_a_failure_says_where_and_why_and_survives_pickling(client):
    with pytest.raises(RunFailed, match="at step only: handler_error: as asked") as caught:
        client.submit("echo", "fail").result(60)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.code, copy.step, str(copy)) == ("handler_error", "only", str(caught.value))


def test_submit_many_keeps_order_and_threads_can_share_a_client(client):
    runs = client.submit_many("echo", iter(range(40)))
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(lambda run: run.result(60), runs)) == list(range(40))
    assert client.submit_many("echo", []) == []


def test_metadata_reaches_the_handler(client):
    assert client.submit("echo", "metadata", metadata={"user": 7}).result(60) == {"user": 7}


def test_events_follow_a_run_to_its_end(client):
    client.pause("echo")
    run = client.submit("echo", 1)
    events = run.events()
    first = next(events)
    client.unpause("echo")
    followed = [first, *events]
    assert followed == list(run.events(follow=False))
    assert followed[-1].type == "run_succeeded"


def nested(levels):
    return [nested(levels - 1)] if levels else 0


@pytest.mark.parametrize(
    ("arguments", "error", "said"),
    [
        ({"priority": 10}, InvalidInput, "0 to 9"),
        ({"priority": True}, InvalidInput, "0 to 9"),
        ({"ids": ["a b"]}, InvalidInput, "id"),
        ({"ids": [42]}, InvalidInput, "id"),
        ({"ids": "a"}, InvalidInput, "must be a list"),
        ({"inputs": [1, 2], "ids": ["a", "a"]}, InvalidInput, "no id twice"),
        ({"inputs": {"text": "hello"}}, InvalidInput, "must be a list"),
        ({"inputs": "hello"}, InvalidInput, "must be a list"),
        ({"inputs": [1, nested(101)]}, TooLarge, "100 levels"),
        ({"inputs": [{1, 2}]}, InvalidInput, "set"),
        ({"metadata": {"x": "x" * 20_000}}, TooLarge, "16 KiB"),
        ({"workflow": "ehco"}, NotFound, "It has: .*echo"),
    ],
)
def test_a_bad_submission_is_refused_whole(client, arguments, error, said):
    before = next(client.runs(), None)
    with pytest.raises(error, match=said):
        client.submit_many(**{"workflow": "echo", "inputs": [1]} | arguments)
    after = next(client.runs(), None)
    assert (after and after.id) == (before and before.id)


def test_a_full_backlog_says_which_runs_were_accepted(client):
    client.pause("echo")
    with pytest.raises(Overloaded, match="max_backlog") as caught:
        client.submit_many("echo", range(700))
    client.unpause("echo")
    assert [client.get(run_id).result(60) for run_id in caught.value.accepted] == list(range(500))


def test_an_unknown_run_is_not_found(client):
    with pytest.raises(NotFound, match="no run nothing"):
        client.get("nothing")


def test_the_async_client_is_the_same_awaited(address, client):
    way = next(iter(address))

    async def use():
        async with AsyncClient(**address) as awaited:
            await awaited.pause("echo")
            runs = await asyncio.gather(*(awaited.submit("echo", n % 10, id=f"{way}-{n % 10}") for n in range(30)))
            with pytest.raises(TimeoutError):
                await runs[0].result(0.05)
            with pytest.raises(Conflict):
                await awaited.submit("echo", "other", id=f"{way}-0")
            await awaited.unpause("echo")
            assert [event.type async for event in runs[0].events()].count("run_succeeded") == 1
            return await asyncio.gather(*(run.result(60) for run in runs))

    assert asyncio.run(use()) == [*range(10)] * 3


def test_no_cancellation_is_lost_whenever_it_comes(address, client):
    ended = client.submit("constant").wait(60)

    async def use():
        async with AsyncClient(**address) as awaited:
            await (await awaited.get(ended.id)).wait()
            for turns in range(1, 60):
                asking = asyncio.create_task(awaited.status())
                for _ in range(turns):
                    await asyncio.sleep(0)
                if asking.cancel():
                    await asyncio.wait([asking])
                    assert asking.cancelled()

    asyncio.run(use())


def test_a_client_closes_straight_after_waiting_for_a_run_that_had_ended(address, client):
    ended = client.submit("constant").wait(60)

    async def use():
        async with AsyncClient(**address) as awaited:
            return await (await awaited.get(ended.id)).wait()

    assert [asyncio.run(use()) for _ in range(20)] == [ended] * 20


def test_a_client_works_on_both_sides_of_a_fork(address):
    script = """
        import gc, json, os, signal, sys, threading
        from rolemesh import Client

        client = Client(**json.loads(sys.argv[1]))
        run = client.submit("echo", "before")
        assert run.result(20) == "before"

        def busy():
            while True:
                client._async

        sys.setswitchinterval(0.0002)
        threading.Thread(target=busy, daemon=True).start()
        for number in range(4):
            if not (child := os.fork()):
                signal.alarm(20)
                assert (run.result(20), client.submit("echo", number).result(20)) == ("before", number)
                client.close()
                gc.collect()
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
            assert client.submit("echo", "after").result(20) == "after"
    """
    command = [sys.executable, "-W", "ignore", "-c", dedent(script), json.dumps(address)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stderr) == (0, "")


def test_an_unreachable_store_is_named_without_its_password():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        with Client("clients", f"redis://:hunter2-secret@{address}/0") as client, pytest.raises(Unavailable) as caught:
            client.submit("echo", 1)
    assert f"cannot reach Redis at redis://{address}/0" in str(caught.value)
    assert "hunter2" not in str(caught.value)


def test_many_runs_are_redriven_together_and_those_of_a_thread_in_their_order(client):
    runs = [client.submit("echo", "fail", thread="redriven" if number % 3 else None) for number in range(18)]
    for run in runs:
        run.wait(60)
    letters = {letter.run_id: letter.id for letter in client.dead_letters()}
    run_ids = [run.id for run in runs]
    assert [run.id for run in client.redrive(*map(letters.get, run_ids))] == run_ids
    ended = [run.wait(60) for run in runs]
    assert all("run_resumed" in [event.type for event in run.events()] for run in runs)
    in_thread = [run.ended_at for run in ended if run.thread]
    assert in_thread == sorted(in_thread)
