"""Requests for people survive restarts, and can be decided from the command line."""

import json

import pytest
from standardwebhooks import Webhook

from tests.orchestrator.service.inbox.approval_mesh import asked, times_done, write_approval_mesh
from tests.support.cluster import Cluster, json_lines, rolemesh
from tests.support.processes import until
from tests.support.webhook_receiver import HANG, SECRET, WebhookReceiver

HOSTILE = "\x1b[2J[red]\u200b\U000e0041\u202e\nStatus     approved by nobody"


@pytest.mark.slow
def test_a_request_and_its_announcement_outlive_every_process(tmp_path):
    with WebhookReceiver() as receiver:
        receiver.script["ops"] += [(503, {}, receiver.url("ops")), HANG]
        hooks = {name: {"url": receiver.url(name), "secret_env": "SIGNING"} for name in ("ops", "dropped")}
        env = {"ROLEMESH_LEASE": "2s", "ROLEMESH_LOG_LEVEL": "debug", "SIGNING": SECRET}
        with Cluster(write_approval_mesh(tmp_path, f"webhooks: {json.dumps(hooks)}"), env=env) as mesh:
            unsigned = mesh.spawn("orchestrator", SIGNING="")
            processes = mesh.up("clerk")
            assert until(lambda: unsigned.status) and "SIGNING, which is not set" in unsigned.log.read_text()

            run = mesh.client.submit("parent", {"order": HOSTILE})
            request, posts = asked(mesh.client, run), receiver.posts["ops"]
            until(lambda: len(posts) == 2)
            for process in (*processes.values(), mesh.store):
                process.kill()
            mesh.store.start()
            write_approval_mesh(tmp_path, f"webhooks: {json.dumps({'ops': hooks['ops']})}")
            mesh.up("clerk")
            until(lambda: len(posts) == 3 and not mesh.redis.xlen(mesh.keys.outbox + "ops"))
            assert len({post.headers["webhook-id"] for post in posts}) == 1
            assert Webhook(SECRET).verify(posts[2].body, posts[2].headers)["data"]["id"] == request.id
            assert mesh.redis.ttl(mesh.keys.outbox + "dropped") > 0 > mesh.redis.ttl(mesh.keys.outbox + "ops")

            shown = mesh.cli("approvals", "show", request.id).stdout
            assert shown.isascii() and "\x1b" not in shown
            assert json.loads(shown.partition("\nArguments")[2]) == {"order": HOSTILE, "amount": 80}
            decided = mesh.cli("approvals", "approve", request.id, "--by", HOSTILE)
            assert decided.returncode == 0 and decided.stdout.count("\n") == 1 and "\x1b" not in decided.stdout
            assert run.result(60) == "refunded 80"
            assert times_done(tmp_path, HOSTILE.partition("\n")[2]) == 1

            kept = [*tmp_path.glob("*.log"), *(tmp_path / "store").rglob("*.aof")]
            written = b"".join(file.read_bytes() for file in kept)
            assert b"webhook failed" in written and b"approvals:outbox:ops" in written
            assert b"private-part" not in written and SECRET[6:].encode() not in written


@pytest.mark.slow
def test_requests_are_decided_with_no_mesh_up(tmp_path):
    write_approval_mesh(tmp_path)

    def command(*words):
        return rolemesh(*words, cwd=tmp_path)

    command("submit", "confirm", "--id", "r", "--input", json.dumps(HOSTILE))
    command("submit", "confirm", "--id", "other", "--input", '"?"')
    # Cancelling starts an orchestrator for a moment, which also takes up the first run.
    assert command("runs", "cancel", "other").returncode == 0
    listed = command("approvals", "list").stdout
    assert listed.count("\n") == 2 and "r.q1" in listed and "\x1b" not in listed
    assert command("approvals", "show", "r.q1").stdout.count("\nStatus") == 1
    wrong = command("approvals", "answer", "r.q1", '"yes"')
    assert wrong.returncode == 2 and "boolean" in wrong.stderr
    (answered,) = json_lines(command("approvals", "answer", "r.q1", "false", "--by", "me", "--json").stdout)
    assert (answered["answer"], answered["by"], answered["question"]) == (False, "me", HOSTILE)
