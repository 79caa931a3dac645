"""An invalid message in a queue or in the inbox becomes a dead letter, and stops no process."""

import json
from contextlib import closing

import pytest

from rolemesh_broker.queues.message import TASK, OutgoingEnvelope
from rolemesh_broker.queues.producer import Producer
from rolemesh_protocol.errors import InvalidInput
from rolemesh_protocol.messages.envelope import VERSION, Envelope
from tests.support.cluster import Cluster, write_project
from tests.support.controlled_handlers import SOURCE, JobControl, history
from tests.support.processes import until

MESH = """
name: invalid
roles: {work: {handler: "handlers:awaited"}}
workflows: {one: {steps: {a: {role: work}}, output: "{{ steps.a.output }}"}}
"""
LONE_SURROGATE = "\ud83d"


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    with Cluster(write_project(tmp_path_factory.mktemp("invalid"), MESH, handlers=SOURCE)) as cluster:
        cluster.up()
        yield cluster


def envelope(**changes):
    fields = {"msg_id": "r.1.1", "sender": "orchestrator", "receiver": "work", "msg_type": "request", "run_id": "r"}
    fields |= {"task_id": "r.1", "attempt": 1, "step": "a", "timestamp": 0, "traceparent": ""}
    return json.dumps(fields | changes).encode()


def reply(**changes):
    fields = {"sender": "work", "receiver": "orchestrator", "msg_type": "response", "reply_to": "r.1.1"}
    return envelope(**fields | {"payload": {"output": "forged"}} | changes)


def celery_message(**changes):
    properties = {"delivery_tag": "1", "delivery_info": {}}
    return json.dumps({"body": "[]", "content-type": "application/json", "properties": properties} | changes)


def new_dead_letter(mesh):
    """The one new dead letter, once the mesh has shown that it still works."""
    until(lambda: list(mesh.client.dead_letters()) or any(process.status is not None for process in mesh.processes))
    assert [process.status for process in mesh.processes] == [None, None]
    assert mesh.client.submit("one", {"name": "next"}).result(60)["attempt"] == 1
    (letter,) = mesh.client.dead_letters()
    assert (letter.kind, letter.code) == ("message", "invalid_message")
    with pytest.raises(InvalidInput, match="no task to try again"):
        mesh.client.redrive(letter.id)
    mesh.client.discard(letter.id)
    assert not mesh.redis.exists(
        mesh.keys.dead_letters, mesh.keys.invalid_messages, mesh.keys.invalid_message_index, mesh.keys.dead_letter_index
    )
    return letter


@pytest.mark.parametrize(
    "message",
    [
        b"\xff\x00",
        "[]",
        "null",
        pytest.param("[" * 5000, id="deep"),
        celery_message(),
        celery_message(headers={"task": "another.task", "id": "1"}),
        celery_message(headers={"task": ["a"]}),
        celery_message(headers={"task": TASK, "compression": "unknown"}),
        celery_message(headers={"task": TASK}, body=None),
        celery_message(**{"content-type": "application/x-python-serialize"}),
    ],
)
def test_rubbish_on_a_queue_is_a_dead_letter(mesh, message):
    mesh.redis.lpush(mesh.keys.queue + "work", message)
    assert new_dead_letter(mesh).role == "work"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"{}", "not an envelope"),
        (envelope(receiver="other"), "for 'other'"),
        (envelope(msg_type="response"), "a response envelope"),
        (envelope(msg_id=LONE_SURROGATE), "envelope"),
    ],
)
def test_a_malformed_or_wrongly_addressed_envelope_is_a_dead_letter(mesh, body, cause):
    with closing(Producer(mesh.store.url, "invalid")) as producer:
        producer.publish([OutgoingEnvelope("work", "r.1.1", body)])
    assert cause in new_dead_letter(mesh).message


@pytest.mark.parametrize(
    "fields",
    [
        {"what": "ever"},
        {"kind": "started", "body": b"\xff"},
        {"kind": "started", "parcel": "404"},
        {"kind": "from_the_future", "body": "{}"},
        {"kind": "submitted", "body": json.dumps({"run_id": "unknown"})},
        {"kind": "submitted", "body": json.dumps({"run_id": LONE_SURROGATE})},
        {"kind": "cancel", "body": json.dumps({"run_id": "r", "request_id": LONE_SURROGATE})},
        {"kind": "discard", "body": json.dumps({"letters": [LONE_SURROGATE]})},
        {"kind": "started", "body": json.dumps({"offer": f"{LONE_SURROGATE}.1.1", "worker": "w"})},
        {"kind": "rejected", "body": json.dumps({"role": LONE_SURROGATE, "cause": "", "text": ""})},
        {"kind": "replied", "body": reply()},
        {"kind": "replied", "body": reply(reply_to=f"{LONE_SURROGATE}.1.1")},
        {"kind": "replied", "body": reply(receiver="work")},
        {"kind": "replied", "body": reply(version=VERSION + 1)},
    ],
)
def test_rubbish_in_the_inbox_is_a_dead_letter(mesh, fields):
    mesh.redis.xadd(mesh.keys.inbox, fields)
    assert new_dead_letter(mesh).message


def test_only_the_role_that_was_asked_can_answer(mesh):
    run = mesh.client.submit("one", {"name": "asked", "hold": True})
    until(lambda: history(run, "attempt_started"))
    mesh.redis.xadd(mesh.keys.inbox, {"kind": "replied", "body": reply(sender="other", reply_to=f"{run.id}.1.1")})
    assert "was sent to work" in new_dead_letter(mesh).message
    JobControl(mesh.folder).release("asked")
    assert run.result(60)["name"] == "asked"


@pytest.mark.parametrize(
    "payload", [b'{"output":1,"confidence":"high"}', pytest.param(b'{"output":%b}' % (b"9" * 5000), id="wide")]
)
def test_a_reply_that_cannot_be_read_is_a_dead_letter_and_its_task_is_tried_again_at_once(mesh, payload):
    name = f"unread{len(payload)}"
    run = mesh.client.submit("one", {"name": name, "hold": True})
    until(lambda: history(run, "attempt_started"))
    body = Envelope.decode(reply(reply_to=f"{run.id}.1.1")).encode(payload)
    mesh.redis.xadd(mesh.keys.inbox, {"kind": "replied", "body": body})
    assert "cannot be read" in new_dead_letter(mesh).message
    assert [event.details["code"] for event in history(run, "attempt_failed")] == ["invalid_output"]
    until(lambda: len(history(run, "attempt_started")) == 2)
    JobControl(mesh.folder).release(name)
    assert run.result(60)["attempt"] == 2
    assert f"{run.id}.1.1" in new_dead_letter(mesh).message, "the first attempt's own answer comes too late"


def test_started_after_finished_changes_nothing(mesh):
    run = mesh.client.submit("one", {"name": "done"})
    before = run.wait(60), run.steps(), list(run.events())
    mesh.redis.xadd(mesh.keys.inbox, {"kind": "started", "body": json.dumps({"offer": f"{run.id}.1.1", "worker": "w"})})
    until(lambda: not mesh.client.status().inbox)
    assert (run.info(), run.steps(), list(run.events())) == before
    assert {step.status for step in run.steps()} == {"succeeded"}


def test_an_answer_has_the_version_of_its_request():
    assert Envelope.decode(envelope(version=VERSION - 1)).answer("response", 0, "").version == VERSION - 1
