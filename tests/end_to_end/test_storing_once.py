"""A run stores a large value once, and every reader and every erasure still finds it."""

import asyncio
import random
import threading
from contextlib import closing

import pytest
import redis
import zstandard

from rolemesh.testing import Harness
from rolemesh_broker.store.connection import AsyncConnection, Connection
from rolemesh_broker.store.runs import as_hash
from rolemesh_broker.store.scans import files_in_use
from rolemesh_protocol.runs.calls import JournalEntry
from tests.support.processes import until

MESH = """
name: once
archive: {after: 1h}
roles:
  reader: {handler: "x:y", retries: 0}
  boss: {handler: "x:y", delegates: [reader]}
workflows:
  delegating: {steps: {a: {role: boss}}}
  one: {steps: {a: {role: reader}}}
  ask:
    steps:
      each:
        workflow: one
        for_each: "{{ input.questions }}"
        input: {document: "{{ input.document }}", n: "{{ item }}"}
"""
DOCUMENT = "confidential " + random.Random(3).randbytes(50_000).hex()
CALLS = []
FAILING = threading.Event()


async def reader(said, ctx):
    def read():
        CALLS.append(ctx.run_id)
        return said["document"]

    document = await ctx.checkpoint("read", read)
    if FAILING.is_set():
        raise ValueError("not yet")
    return {"n": said.get("n"), "document": document}


async def boss(said, ctx):
    answers = [await ctx.delegate("reader", said | {"n": n}) for n in range(10)]
    return [answer["document"] == DOCUMENT for answer in answers]


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    file = tmp_path_factory.mktemp("once") / "mesh.yaml"
    file.write_text(MESH)
    with (
        Harness(file, handlers={"reader": reader, "boss": boss}, live=True) as mesh,
        redis.from_url(mesh.redis_url) as mesh.redis,
    ):
        yield mesh


def size_of(mesh, run):
    return sum(mesh.redis.memory_usage(key, samples=0) for key in mesh.redis.keys(f"*{run.id}*") + journals(mesh, run))


def journals(mesh, run):
    return [b"once:journal:" + key for key in mesh.redis.smembers(f"once:journals:{run.id}")]


def pieces(mesh, run):
    stored = mesh.redis.hvals(f"once:pieces:{run.id}")
    return b"".join(zstandard.decompress(each[5:]) if each[:1] == b"Z" else each for each in stored)


def move_all(mesh):
    """Ended runs move at once when Redis is half full."""
    mesh.redis.config_set("maxmemory", 2 * mesh.redis.info("memory")["used_memory"])
    until(lambda: not mesh.redis.keys("once:run:*"))
    mesh.redis.config_set("maxmemory", "1gb")


def test_children_and_journals_share_a_document_until_the_run_is_deleted(mesh):
    run = mesh.client.submit("ask", {"document": DOCUMENT, "questions": list(range(20))})
    answers = [{"a": {"n": n, "document": DOCUMENT}} for n in range(20)]
    assert run.result(30) == {"each": answers}
    assert size_of(mesh, run) < 0.05 * 100 * len(DOCUMENT)  # It occurs over 100 times.
    assert [entries[0].result for entries in run.export().journals.values()] == [DOCUMENT] * 20
    run.delete()
    assert not mesh.redis.keys(f"*{run.id}*")


def test_delegates_share_a_document_with_their_caller_s_journal(mesh):
    run = mesh.client.submit("delegating", {"document": DOCUMENT})
    assert run.result(30) == {"a": [True] * 10}
    assert size_of(mesh, run) < 0.05 * 50 * len(DOCUMENT)  # It occurs over 50 times.
    settled = [entry.settlement for entries in run.export().journals.values() for entry in entries if entry.settlement]
    assert [DOCUMENT in each.model_dump_json() for each in settled] == [True] * 10


def test_redaction_removes_the_pieces_of_what_it_hides_and_keeps_the_others(mesh):
    kept = random.Random(4).randbytes(5000).hex()
    run = mesh.client.submit("one", {"document": DOCUMENT, "n": kept})
    run.result(30)
    assert b"confidential" in pieces(mesh, run)
    run.redact("document")
    assert b"confidential" not in pieces(mesh, run)
    assert run.result()["a"]["n"] == kept
    assert "confidential" not in run.export().model_dump_json()


@pytest.mark.slow
def test_a_moved_run_is_resumed_from_its_packed_journal(mesh):
    FAILING.set()
    run = mesh.client.submit("one", {"document": DOCUMENT})
    assert run.wait(30).status == "failed"
    move_all(mesh)
    assert not mesh.redis.keys("once:pieces:*")
    FAILING.clear()
    run.resume()
    assert run.result(30)["a"]["document"] == DOCUMENT
    assert CALLS.count(run.id) == 1 and size_of(mesh, run) < 2 * len(DOCUMENT)


def test_a_fork_keeps_a_journal_that_it_took_over_when_its_original_is_deleted(mesh):
    run = mesh.client.submit("one", {"document": DOCUMENT})
    run.result(30)
    (journal,) = journals(mesh, run)
    with closing(Connection(mesh.redis_url, "once")) as connection:
        mesh.redis.sadd(connection.keys.leases + "worker", "offer")
        entry = JournalEntry(number=2, key="k", kind="checkpoint", name="later", attempt=2, at=0).encode()
        owner = ("worker", "offer", journal.removeprefix(b"once:journal:"), "fork")
        assert connection.call("worker/write_journal", *owner, "", "", 0, 0, 2, entry)
        run.delete()
        (words,) = connection.call("read_hashes", journal)
    assert [entry.result for entry in JournalEntry.decode_all(as_hash(words))] == [DOCUMENT, None]
    mesh.redis.delete(journal, "once:pieces:fork", "once:journals:fork")


def test_a_file_that_only_a_packed_value_mentions_is_still_in_use(mesh):
    async def in_use():
        connection = AsyncConnection(mesh.redis_url, "once")
        try:
            return await files_in_use(connection)
        finally:
            await connection.close()

    file_id = "file_" + "ab" * 16
    mesh.client.submit("one", {"document": f"{DOCUMENT[:3000]} {file_id} {DOCUMENT[3000:]}"}).result(30)
    assert file_id in asyncio.run(in_use())
