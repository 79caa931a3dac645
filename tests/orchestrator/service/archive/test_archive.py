"""Ended runs move to the archive, and can be read, resumed and deleted from there."""

import asyncio
import threading
from pathlib import Path

import pytest
from structlog.testing import capture_logs

from rolemesh import AsyncClient, Client
from rolemesh_broker.store.archive import files
from rolemesh_protocol.errors import Conflict, Misconfigured, NotFound, RolemeshError
from tests.orchestrator.service.archive.payment_mesh import CARD, address, discard, order, payment_mesh, stored
from tests.support.processes import until


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    folder = tmp_path_factory.mktemp("payments")
    with payment_mesh(folder, f"archive: {{url: '{folder}/archive', after: 10ms}}") as mesh:
        yield mesh


@pytest.fixture
def held_write(monkeypatch):
    """This event blocks the archiver after it has written a file, until the event is set."""
    held_write, write = threading.Event(), files.write
    held_write.written = []

    def held(address, data):
        write(address, data)
        held_write.written.append((address, data))
        held_write.wait(30)

    monkeypatch.setattr(files, "write", held)
    yield held_write
    held_write.set()


def everything(client, run_id, approval):
    run = client.get(run_id)
    (child,) = (client.get(name) for name in run.export().runs if name != run_id)
    own = [(each.info(), each.input(), each.steps(), list(each.events()), each.export()) for each in (run, child)]
    return own, run.result(), run.output_of("pay"), child.journal("do"), client.approval(approval)


def test_an_archived_run_reads_as_before_and_leaves_only_its_head(mesh, held_write):
    run, approval = order(mesh, "../../etc/x")
    before = everything(mesh.client, run.id, approval)
    assert len(before[3]) == 3
    held_write.set()
    copy = Path(until(lambda: address(mesh, run)))

    assert copy.parent == mesh.folder / "archive" / "payments"
    assert set(mesh.redis.hkeys(f"payments:run:{run.id}")) == {b"head", b"fingerprint", b"definition", b"archive"}
    assert "Zo\\xc3" not in stored(mesh)
    with Client("payments", mesh.redis_url) as fresh:
        assert everything(fresh, run.id, approval) == before
        assert run.id in [each.id for each in fresh.runs(status="succeeded")]
        assert fresh.submit("order", {"who": {"card": CARD}}, id=run.id).result() == f"Paid with {CARD}"
        with pytest.raises(Conflict):
            fresh.submit("order", {}, id=run.id)
        assert run.fork("last").result(30) == f"Paid with {CARD}"


def test_an_archived_run_is_resumed_without_repeating_its_write(mesh):
    run = mesh.client.submit("picky", {"card": "resumed", "needs": "a"})
    run.wait(30)
    later = mesh.client.submit("echo", 1)
    until(lambda: address(mesh, later))
    assert not address(mesh, run), "an open dead letter keeps it"
    discard(mesh, run)
    first = Path(until(lambda: address(mesh, run)))
    (mesh.folder / "a").touch()

    run.resume()

    assert run.result(30) == "done"
    assert (mesh.folder / "charged").read_text().count("resumed") == 1
    until(lambda: address(mesh, run) and not first.exists())


def test_a_run_that_is_resumed_while_it_is_copied_stays(mesh, held_write):
    run = mesh.client.submit("picky", {"card": "raced", "needs": "b"})
    run.wait(30)
    discard(mesh, run)
    ((stale, _),) = until(lambda: held_write.written)
    (mesh.folder / "b").touch()
    run.resume()
    run.wait(30)
    held_write.set()
    assert until(lambda: address(mesh, run)) != stale
    assert run.result() == "done"
    assert mesh.redis.zscore("payments:litter", stale)


def test_a_run_stays_while_its_redriven_fork_needs_its_journal(mesh):
    run = mesh.client.submit("lenient", {"card": "forked", "needs": "c"})
    assert run.result(30) == "later"
    (mesh.folder / "c").touch()
    mesh.client.pause("picky")
    (fork,) = mesh.client.redrive(*(each.id for each in mesh.client.dead_letters() if each.run_id == run.id))
    later = mesh.client.submit("echo", 2)
    until(lambda: address(mesh, later))
    with pytest.raises(Conflict, match="a fork of"):
        run.delete()
    mesh.client.unpause("picky")
    fork.wait(30)
    assert fork.output_of("do") == "done"
    assert (mesh.folder / "charged").read_text().count("forked") == 1
    until(lambda: address(mesh, run))


def test_an_unreadable_copy_fails_only_those_who_wait_for_it(mesh):
    lost, kept = (mesh.client.submit("echo", word) for word in ("lost", "kept"))
    Path(until(lambda: address(mesh, lost))).unlink()

    async def both():
        async with AsyncClient("payments", mesh.redis_url) as client:
            runs = [await client.get(run.id) for run in (lost, kept)]
            return await asyncio.gather(*(run.result(30) for run in runs), return_exceptions=True)

    error, output = asyncio.run(both())
    assert "cannot read from the archive" in str(error)
    assert output == "kept"


def test_deleting_leaves_nothing_of_a_run(mesh):
    archived = mesh.client.submit("echo", "private words", id="doomed-1")
    failed = mesh.client.submit("picky", {"card": "private words", "needs": "never"}, id="doomed-2")
    waiting = mesh.client.submit("order", {"who": {"card": 1}})
    failed.wait(30)
    copy = Path(until(lambda: address(mesh, archived)))
    assert "private words" in stored(mesh)

    archived.delete()
    failed.delete()

    assert not copy.exists()
    assert "private words" not in stored(mesh)
    assert "doomed" not in stored(mesh)
    with pytest.raises(NotFound):
        failed.delete()
    with pytest.raises(Conflict, match="is still"):
        waiting.delete()


def test_a_broken_archive_loses_nothing_then_relieves_a_full_store_and_is_emptied_by_retention(tmp_path):
    blocked = tmp_path / "archive"
    blocked.touch()
    with capture_logs() as logs, payment_mesh(tmp_path, f"archive: {{url: '{blocked}', after: 10ms}}") as mesh:
        run = mesh.client.submit("echo", "kept")
        until(lambda: any(line["event"] == "the archive is failing" for line in logs))
        assert run.result() == "kept"
        mesh.redis.config_set("maxmemory", 1)
        blocked.unlink()
        copy = Path(until(lambda: address(mesh, run)))
        mesh.redis.config_set("maxmemory", 0)

        blocked.rename(tmp_path / "unmounted")
        with pytest.raises(RolemeshError, match="is archived, and this process cannot read from the archive at"):
            run.result()
        (tmp_path / "unmounted").rename(blocked)
        assert run.result() == "kept"

        mesh.redis.zadd("payments:expiry", {run.id: 1})
        until(lambda: not copy.exists())
        assert not list(mesh.client.runs())


@pytest.mark.parametrize("url", ["s3://key:hunter2@bucket/runs", "s3://bucket/runs?secret=hunter2", "runs", "ftp://x"])
def test_an_unusable_address_is_refused_and_not_repeated(url):
    with pytest.raises(Misconfigured) as raised:
        files.folder_for(url, "payments")
    assert "hunter2" not in str(raised.value)
