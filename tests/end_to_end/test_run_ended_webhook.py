"""The webhook that spares a caller from polling."""

from standardwebhooks import Webhook

from rolemesh.testing import Harness
from tests.support.cluster import write_project
from tests.support.processes import until
from tests.support.webhook_receiver import SECRET, WebhookReceiver

MESH = """
name: hooks
roles: {echo: {handler: roles:echo}}
workflows:
  child: {steps: {do: {role: echo}}}
  parent: {steps: {below: {workflow: child}}}
  ask: {steps: {ask: {human: {question: Well}}}}
webhooks:
  done: {url: "${HOOK_URL}", secret_env: HOOK_SECRET, events: [run_ended]}
"""


def test_each_submitted_run_s_end_is_announced_without_its_data(tmp_path, monkeypatch):
    with WebhookReceiver() as receiver:
        monkeypatch.setenv("HOOK_URL", receiver.url("done"))
        monkeypatch.setenv("HOOK_SECRET", SECRET)
        with Harness(write_project(tmp_path, MESH, roles="def echo(value): return value"), live=True) as mesh:
            mesh.run("parent", "private", id="good")
            mesh.client.submit("ask", id="dropped").cancel()
            until(lambda: len(receiver.posts["done"]) >= 2)
    told = [Webhook(SECRET).verify(post.body, post.headers)["data"] for post in receiver.posts["done"]]
    assert [(run["id"], run["status"]) for run in told] == [("good", "succeeded"), ("dropped", "cancelled")]
    assert set(told[0]) == {"id", "workflow", "thread", "status", "error", "usage"}
