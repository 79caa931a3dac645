"""Write stored/ with the released code. The result is committed, so the test needs neither this script nor git.

Run it again only to add a case, and always on the release:

    git worktree add ../release 32e9ead
    cp -r tests/upgrade ../release/tests/
    (cd ../release && uv run python -m tests.upgrade.write_store)
    rm -r tests/upgrade/stored && cp -r ../release/tests/upgrade/stored tests/upgrade/

Each run's id is the order that it handles. See `scripted_mesh.Model` for what the words of a request mean.
The imports of `tests.cluster`, `tests.provider` and `tests.processes` are the release's own fixtures.
"""

import re
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.processes import until

import rolemesh
from tests import cluster, provider
from tests.upgrade.dump import NEUTRAL_FOLDER, dump
from tests.upgrade.scripted_mesh import STORED, scripted_mesh

RELEASE = "32e9ead"


def submit(mesh, workflow, order, actions, **options):
    return mesh.client.submit(workflow, f"Order {order}: {actions}.", id=order, **options)


def approval_of(mesh, run):
    return until(lambda: list(mesh.client.approvals(run=run.id)))[0]


def write_archived_runs(mesh):
    batch = mesh.client.submit("batch", ["Order A1: ask refund.", "Order A2: payer+refund."], id="A0")
    mesh.client.answer(approval_of(mesh, batch).id, "closed", by="tester")
    cancelled = submit(mesh, "clerk", "A3", "refund notify")
    approval_of(mesh, cancelled)
    cancelled.cancel()
    until(lambda: all(mesh.redis.hget(mesh.keys.run + run.id, "archive") for run in (batch, cancelled)))


def write_ended_runs(mesh):
    exported = submit(mesh, "clerk", "E1", "look_up payer+refund notify")
    mesh.client.approve(approval_of(mesh, exported).id, by="tester")
    exported.result(30)
    for order, actions in (("T1", "remember"), ("T2", "look_up"), ("T3", "look_up")):
        submit(mesh, "clerk", order, actions, thread="ada", metadata={"customer": "ada"}).result(30)
    for run_id in ("C1", "C2"):
        mesh.client.submit("cached", "Order C1: customer.", id=run_id, metadata={"customer": "ada"}).result(30)
    return exported.export()


def write_dead_letters(mesh):
    (mesh.folder / "broken").touch()
    for run in (
        submit(mesh, "clerk", "D1", "refund outage"),
        submit(mesh, "desk", "D2", "ask refund print"),
        submit(mesh, "desk", "D3", "payer+refund+outage"),
        submit(mesh, "clerk", "D4", "payer+refund+costly"),
    ):
        assert run.wait(30).status == "failed"


def write_waiting_runs(mesh):
    for run in (
        submit(mesh, "clerk", "W1", "look_up refund notify", thread="bo", metadata={"customer": "ada"}),
        submit(mesh, "clerk", "W2", "payer+refund notify"),
        submit(mesh, "clerk", "W3", "payer+refund+notify"),
        submit(mesh, "desk", "W4", "checkpoint ask refund payer+refund notify"),
        mesh.client.submit("batch", ["Order W6: refund."], id="W5"),
    ):
        approval_of(mesh, run)


def write_queued_runs(mesh, workers, orchestrator):
    """Q1 and Q2 wait for a worker, Q2 with an approved call. No orchestrator has seen Q3."""
    approved = submit(mesh, "clerk", "Q2", "refund notify")
    approval = approval_of(mesh, approved)
    for worker in workers:
        worker.stop()
    submit(mesh, "clerk", "Q1", "refund")
    mesh.client.approve(approval.id, by="tester")
    until(lambda: mesh.role("clerk").backlog == 2)
    orchestrator.stop()
    submit(mesh, "desk", "Q3", "refund")


def save(name, content, folder):
    """Store a file without this machine's name and paths."""
    host = re.escape(socket.gethostname())
    content = re.sub(rf"\b{host}(?=-\d+-)", "host", content.replace(str(folder), NEUTRAL_FOLDER))
    assert not re.search(rf"\b{host}\b", content), f"{name} names this host"
    assert not re.search(rf'File \\"(?!{NEUTRAL_FOLDER})', content), f"a traceback in {name} has a path of this machine"
    (STORED / name).parent.mkdir(parents=True, exist_ok=True)
    (STORED / name).write_text(content, "utf-8")


def main():
    checkout = Path(rolemesh.__file__).parent
    commit = subprocess.check_output(["git", "describe", "--always", "--dirty", "--exclude=*"], cwd=checkout, text=True)
    if not re.fullmatch(rf"{RELEASE}\w*\n", commit):
        raise SystemExit(f"Rolemesh is imported from commit {commit.strip()}. Run this on an unchanged {RELEASE}.")
    with tempfile.TemporaryDirectory() as scratch, scripted_mesh(Path(scratch).resolve(), cluster, provider) as mesh:
        workers = [mesh.worker(role) for role in mesh.mesh.roles]
        archiving = mesh.orchestrator(ARCHIVE_AFTER="1ms")
        write_archived_runs(mesh)
        archiving.stop()
        orchestrator = mesh.orchestrator()
        export = write_ended_runs(mesh)
        write_dead_letters(mesh)
        write_waiting_runs(mesh)
        write_queued_runs(mesh, workers, orchestrator)

        shutil.rmtree(STORED, ignore_errors=True)
        save("store.tsv", dump(mesh.redis), mesh.folder)
        save("export.json", export.encode().decode(), mesh.folder)
        for file in [mesh.folder / "calls.txt", *(mesh.folder / "archive").rglob("*.json")]:
            save(file.relative_to(mesh.folder), file.read_text("utf-8"), mesh.folder)


if __name__ == "__main__":
    main()
