"""Webhook events are signed, retried in order and made safe for chat."""

import json
import subprocess
import sys
from contextlib import ExitStack

import pytest
import redis
from standardwebhooks import Webhook

from rolemesh.testing import Harness
from rolemesh_orchestrator.service.webhooks import chat, client, sender
from rolemesh_protocol.errors import Misconfigured
from rolemesh_protocol.runs.webhook_events import WebhookEvent
from tests.support.cluster import write_project
from tests.support.processes import until
from tests.support.webhook_receiver import HANG, SECRET, WebhookReceiver

WORKFLOWS = {
    "ask": {"steps": {"ask": {"human": {"question": "Well?"}}}},
    "fail": {"steps": {"fail": {"role": "failing", "retries": 0}}},
}
ALL = ["approval", "dead_letter", "run_ended"]


@pytest.fixture
def receiver():
    with WebhookReceiver() as server:
        yield server


@pytest.fixture
def start(tmp_path, monkeypatch, receiver):
    monkeypatch.setenv("HOOK_SECRET", SECRET)
    monkeypatch.setenv("ROLEMESH_LEASE", "1s")

    def start(**hooks):
        webhooks = {name: {"url": receiver.url(name), "secret_env": "HOOK_SECRET"} | hooks[name] for name in hooks}
        roles = {"failing": {"handler": "roles:fail"}}
        mesh = json.dumps({"name": "hooks", "roles": roles, "workflows": WORKFLOWS, "webhooks": webhooks})
        file = write_project(tmp_path, mesh, roles="def fail(value):\n    raise ValueError('broken')")
        return running.enter_context(Harness(file, live=True))

    with ExitStack() as running:
        yield start


def test_each_webhook_gets_its_events_signed_and_the_store_lets_go_of_them(start, receiver):
    mesh = start(all={"events": ALL}, asks={"events": ["approval"], "format": "slack"})
    mesh.client.submit("fail", id="bad").wait(60)
    mesh.client.submit("ask", {"text": "退款"}, id="open")
    until(lambda: len(receiver.posts["all"]) == 3 and receiver.posts["asks"])
    letter, ended, asked = (Webhook(SECRET).verify(post.body, post.headers) for post in receiver.posts["all"])
    assert (letter["type"], letter["data"]["run_id"]) == ("dead_letter", "bad")
    assert (ended["type"], ended["data"]["status"]) == ("run_ended", "failed")
    assert (asked["type"], asked["data"]["arguments"]) == ("approval", {"text": "退款"})
    assert ["approvals show open.q1" in post.json["text"] for post in receiver.posts["asks"]] == [True]
    with redis.from_url(mesh.redis_url) as store:
        until(lambda: not store.xlen("hooks:outbox:all"))


def test_retries_keep_their_id_and_the_order_and_wait_as_told(start, receiver, monkeypatch):
    monkeypatch.setattr(client, "TIMEOUT", 0.5)
    receiver.script["ops"] += [(429, {"retry-after": "0.5"}, ""), HANG, (503, {"retry-after": "soon"}, "")]
    mesh = start(ops={})
    for name in "abc":
        mesh.client.submit("ask", id=name)
        until(lambda name=name: list(mesh.client.approvals(run=name)))  # Otherwise a later run could ask first.
    posts = receiver.posts["ops"]
    until(lambda: posts and posts[-1].json["data"]["run_id"] == "c")
    runs = [post.json["data"]["run_id"] for post in posts]
    assert runs == sorted(runs) and runs.count("a") >= 4 and "b" in runs
    assert len({post.headers["webhook-id"] for post in posts}) == 3
    assert posts[1].at - posts[0].at >= 0.5


def test_a_stuck_receiver_holds_up_nothing_else(start, receiver, monkeypatch):
    monkeypatch.setattr(client, "TIMEOUT", 600)
    receiver.script["stuck"].append(HANG)
    mesh = start(stuck={}, fine={})
    run = mesh.client.submit("ask", id="a")
    until(lambda: receiver.posts["stuck"])
    mesh.client.submit("ask")
    mesh.client.answer("a.q1", 7)
    run.result(60)
    until(lambda: len(receiver.posts["fine"]) == 2)
    assert len(receiver.posts["stuck"]) == 1


def test_what_is_given_up_on_is_a_dead_letter_that_is_not_announced(start, receiver, monkeypatch):
    monkeypatch.setattr(sender, "MAX_AGE_SECONDS", 0)
    receiver.script["moved"] += [(307, {"location": receiver.url("elsewhere")}, "")] * 3
    receiver.script["down"] += [(500, {}, receiver.url("down"))] * 3
    receiver.script["wecom"] += [(200, {}, body) for body in ("<html>", '{"errcode": -1}', '{"errcode": 93000}')]
    mesh = start(moved={}, down={}, wecom={"format": "wecom"}, fine={})
    mesh.client.submit("ask", id="lost")
    until(lambda: len(list(mesh.client.dead_letters())) == 3)
    letters = sorted(mesh.client.dead_letters(), key=lambda letter: letter.id)
    assert [each.message.rpartition(": ")[2] for each in letters] == ["HTTP 500", "HTTP 307", "WeCom error 93000"]
    assert all(letter.kind == "message" and "lost.q1" in letter.envelope for letter in letters)
    mesh.client.submit("ask", id="next")
    until(lambda: all(b"next.q1" in receiver.posts[name][-1].body for name in ("moved", "down", "wecom", "fine")))
    assert [len(receiver.posts[name]) for name in ("moved", "down", "wecom", "fine", "elsewhere")] == [4, 4, 4, 2, 0]
    mesh.client.discard(*(letter.id for letter in letters))
    assert not list(mesh.client.dead_letters())


def test_a_refusal_does_not_block_the_line_for_as_long_as_an_outage(start, receiver):
    receiver.script["ops"] += [(400, {}, "")] * 3
    mesh = start(ops={})
    mesh.client.submit("ask")
    assert "HTTP 400" in until(lambda: list(mesh.client.dead_letters()))[0].message


@pytest.mark.parametrize(("secret", "problem"), [("", "is not set"), ("hunter2!", "base64"), ("whsec_YWJj", "24")])
def test_an_unusable_secret_is_named_but_not_shown(secret, problem):
    webhook = client.Webhook(url="http://127.0.0.1/", secret_env="HOOK_SECRET")
    with pytest.raises(Misconfigured, match=f"webhook ops .*HOOK_SECRET.*{problem}") as caught:
        client.WebhookClient("ops", webhook, {"HOOK_SECRET": secret})
    assert not secret or secret not in str(caught.value)


def test_an_unusable_proxy_setting_is_reported_at_the_start(monkeypatch):
    monkeypatch.setenv("https_proxy", "gopher://127.0.0.1")
    monkeypatch.setenv("no_proxy", "")
    with pytest.raises(Misconfigured, match="HTTPS_PROXY"):
        client.WebhookClient("ops", client.Webhook(url="http://127.0.0.1/", format="slack"), {})


def texts(**data):
    event = WebhookEvent(event="approval", at=0, data={"id": "r.q1", "question": "Well?"} | data)
    return chat.slack(event)["text"], chat.wecom(event)["text"]["content"]


def test_chat_messages_carry_no_mention_link_or_forged_line():
    hostile = "<!channel> <@U1> @all <https://evil.example|bank> www.evil.example 10.1.2.3 \u202e\nSee: this"
    for text in texts(id=hostile, question=hostile, thread=hostile, arguments={"to": hostile, "amount": 12.5}):
        assert not [bad for bad in ("<", ">", "@", "://", "evil.example", "10.1.2.3", "\u202e") if bad in text]
        assert text.count("\nSee:") == 1 and "12.5" in text


@pytest.mark.parametrize("filler", ["退", "&", "<", "\x00", "a."])
def test_chat_messages_fit_and_never_show_part_of_the_arguments(filler):
    fields = dict.fromkeys(("id", "question", "workflow", "thread", "step", "role", "tool", "arguments"), filler * 4000)
    for text, most in zip(texts(**fields), (4000, 2048), strict=True):
        assert len(text.encode()) <= most and "Arguments: too long" in text


def test_an_orchestrator_without_webhooks_loads_no_http_client():
    code = "import sys, rolemesh_orchestrator.service.main; sys.exit('httpx2' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
