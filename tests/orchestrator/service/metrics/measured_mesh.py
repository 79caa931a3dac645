"""This mesh does a little of everything that the metrics measure."""

import json
from contextlib import contextmanager, suppress

from rolemesh import RunFailed
from tests.support.cluster import write_project
from tests.support.provider import Provider, answer, call, calls, error, text

MESH = """
name: measured
limits:
  quota: {requests_per_minute: 60000, tokens_per_minute: 100000000, usd_per_day: 1000}
models:
  main: {model: m, base_url: "URL", context_window: 10000, max_output_tokens: 100, limits: [quota],
         price: {input: 1000, output: 2000}}
tools:
  look: {handler: "roles:look", effect: read}
roles:
  writer:
    model: main
    prompt: Write.
    output: "roles:Note"
    tools: [look]
    delegates: [clerk]
  clerk: {handler: "roles:clerk", backoff: 0.01s, breaker: false, description: Files things.}
workflows:
  write: {steps: {write: {role: writer}}}
  file: {steps: {file: {role: clerk, cache: 1h}}}
  ask: {steps: {ask: {human: {question: "Well?"}}}}
"""
ROLES = """
from pydantic import BaseModel
from rolemesh import Context, PermanentError, Result, RetryableError
from rolemesh_protocol.errors import CallFailed
from rolemesh_protocol.messages.result import Usage

class Note(BaseModel):
    text: str

def look(what: str) -> str:
    "Look something up."
    if what == "missing":
        raise PermanentError("not there")
    return "found"

def clerk(job: dict, ctx: Context):
    if job.get("fail"):
        raise CallFailed(job["fail"], "no")
    if job.get("flaky") and ctx.attempt == 1:
        raise RetryableError("once more")
    return Result("filed", usage=Usage(input_tokens=job.get("tokens", 0)))
"""


def _script(refused):
    def script(request):
        if request.turn == 0:
            made = [call("look", {"what": what}, id=what) for what in ("there", "missing")]
            return calls(
                *made, call("clerk", {"input": {"for": request.messages[-1]["content"]}}, id="c"), usage=(100, 10)
            )
        if request.turn == 1 and request.raw not in refused:
            refused.add(request.raw)
            return error(429, headers={"Retry-After": "0.01"})
        return text("no JSON", usage=(100, 10)) if request.turn == 1 else answer({"text": "done"}, usage=(100, 10))

    return script


@contextmanager
def measured_mesh(folder):
    """Gives the mesh file."""
    with Provider(_script(set())) as provider:
        yield write_project(folder, MESH.replace("URL", provider.url), roles=ROLES)


def run_workload(client, day):
    """Five runs, of which one fails. The model is called three times, and the clerk gets five tasks."""
    client.submit("file", {"day": day, "tokens": 7}).result(60)
    runs = [
        client.submit("file", {"day": day, "tokens": 7}),
        client.submit("file", {"day": day, "flaky": True}),
        client.submit("file", {"fail": f"invented_{day}"}),
        client.submit("write", json.dumps(day)),
    ]
    for run in runs:
        with suppress(RunFailed):
            run.result(60)
    assert [run.info().status for run in runs] == ["succeeded", "succeeded", "failed", "succeeded"]
