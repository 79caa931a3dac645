"""These tests send a worker's scripts through one pipeline to a real store."""

import asyncio
import os
import signal

import pytest

from rolemesh.local.store.valkey import Valkey
from rolemesh_broker.store.worker.pipelining import PipeliningConnection
from rolemesh_protocol.errors import Unavailable


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with Valkey(tmp_path_factory.mktemp("store")) as store:
        yield store


@pytest.fixture
def run(store, request):
    """Run `test(connection, write)`. A write to a journal succeeds only under an offer whose name is `held`."""

    async def main(test):
        connection = PipeliningConnection(store.url, request.node.name)

        def write(journal, offer="held", entry=b"{}"):
            call = connection.call("worker/write_journal", "worker", offer, journal, "run", "", "", 0, 0, 1, entry)
            return asyncio.create_task(call)

        try:
            await connection.redis.sadd(connection.keys.leases + "worker", "held")
            assert await write("first")
            await test(connection, write)
        finally:
            await connection.close()

    return lambda test: asyncio.run(main(test))


def test_calls_share_round_trips_and_each_gets_its_own_reply(run):
    async def test(connection, write):
        before = (await connection.redis.info())["total_reads_processed"]
        replies = await asyncio.gather(*(write(number, "lost" if number % 3 else "held") for number in range(60)))
        assert replies == [1, None, None] * 20
        assert (await connection.redis.info())["total_reads_processed"] - before < 10

    run(test)


def test_a_cancelled_call_is_still_sent_and_a_refused_one_leaves_the_others_alone(run):
    async def test(connection, write):
        await connection.redis.set(connection.keys.journal + "broken", "not a hash")
        broken, cancelled, fenced, good = write("broken"), write("cancelled"), write("a", "lost"), write("b")
        await asyncio.sleep(0)
        cancelled.cancel()
        with pytest.raises(Unavailable, match="WRONGTYPE"):
            await broken
        assert (await fenced, await good) == (None, 1)
        assert await connection.redis.exists(connection.keys.journal + "cancelled")

    run(test)


def test_large_calls_are_stored_whole_after_the_scripts_were_flushed(run):
    async def test(connection, write):
        await connection.redis.script_flush()
        entries = [bytes([letter]) * 600_000 for letter in b"abcd"]
        assert all(await asyncio.gather(*(write(number, entry=entry) for number, entry in enumerate(entries))))
        assert [await connection.redis.hget(f"{connection.keys.journal}{n}", "1") for n in range(4)] == entries

    run(test)


def test_calls_in_flight_fail_with_the_store_and_later_ones_succeed(run, store):
    async def test(connection, write):
        os.kill(store.pid, signal.SIGSTOP)
        calls = [write(number) for number in range(3)]
        await asyncio.sleep(0.02)
        calls.append(write("waiting"))
        store.kill()
        assert [type(error) for error in await asyncio.gather(*calls, return_exceptions=True)] == [Unavailable] * 4
        store.start()
        assert await asyncio.gather(write("a", "lost"), write("b")) == [None, 1]

    run(test)


def test_a_replica_is_left_so_that_the_next_call_can_find_the_master(run, store):
    async def test(connection, write):
        await connection.redis.execute_command("REPLICAOF", "127.0.0.1", store.port)
        before = (await connection.redis.info())["total_connections_received"]
        with pytest.raises(Unavailable):
            await write("a")
        await connection.redis.execute_command("REPLICAOF", "NO", "ONE")
        assert await write("b")
        assert (await connection.redis.info())["total_connections_received"] > before

    run(test)
