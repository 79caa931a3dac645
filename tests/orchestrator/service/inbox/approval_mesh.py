"""This mesh asks people in every way that Rolemesh offers."""

from tests.support.cluster import write_project
from tests.support.processes import until

MESH = """
name: approvals
models:
  small: {provider: openai-compatible, model: scripted, base_url: "http://127.0.0.1:9/v1"}
tools:
  refund: {handler: roles:refund, approval: {when: "{{ args.amount > 50 }}"}}
  hurried: {handler: roles:refund, approval: {expires: 100ms}}
roles:
  clerk: {handler: roles:clerk, tools: [refund, hurried], concurrency: 1}
  counter: {handler: roles:count, retries: 0}
  agent: {model: small, prompt: Help., tools: [refund, hurried]}
workflows:
  clerk: {steps: {do: {role: clerk}}, output: "{{ steps.do.output }}"}
  parent: {steps: {below: {workflow: clerk}}, output: "{{ steps.below.output }}"}
  grandparent: {steps: {below: {workflow: parent}}, output: "{{ steps.below.output }}"}
  timed: {deadline: 1s, steps: {do: {role: clerk}}, output: "{{ steps.do.output }}"}
  agent: {steps: {do: {role: agent}}, output: "{{ steps.do.output }}"}
  count: {steps: {do: {role: counter, on_error: human}}, output: "{{ steps.do.output }}"}
  rate:
    steps:
      ask: {for_each: "{{ input }}", human: {question: "Rate {{ item }}", output: {type: integer, maximum: 5}}}
    output: "{{ steps.ask.output }}"
  confirm:
    steps: {ask: {human: {question: "{{ input }}", output: {type: boolean}}}}
    output: "{{ steps.ask.output }}"
  lapse:
    steps: {ask: {human: {question: Anyone, expires: 100ms}, on_error: {use: "{{ error.code }}"}}}
    output: "{{ steps.ask.output }}"
  undone:
    steps:
      first: {role: clerk, input: {}, undo: {role: clerk, input: {hand_over: stuck}}}
      then: {role: counter, input: never, needs: [first]}
"""

ROLES = """
import asyncio
from pathlib import Path

from rolemesh import Context

HERE = Path(__file__).parent


def note(text):
    with (HERE / "done").open("a") as file:
        print(text, file=file)


def refund(order: str, amount: float) -> str:
    note(order)
    return f"refunded {amount:g}"


async def clerk(job: dict, ctx: Context):
    while "hold" in job and not (HERE / job["hold"]).exists():
        await asyncio.sleep(0.01)
    if "hand_over" in job:
        await ctx.hand_over(job["hand_over"])
    if "order" in job:
        return await ctx.tool(job.get("tool", "refund"), order=job["order"], amount=job.get("amount", 80))
    return "by the clerk"


def count(name: str) -> int:
    note(name)
    return int((HERE / name).read_text())
"""


def write_approval_mesh(folder, extra=""):
    return write_project(folder, MESH + extra, roles=ROLES)


def times_done(folder, name):
    return (folder / "done").read_text().split("\n").count(name) if (folder / "done").exists() else 0


def asked(client, run):
    """The one request that the run waits on."""
    until(lambda: run.status() == "waiting" or run.status().ended)
    (approval,) = until(lambda: list(client.approvals(run=run.id)) or run.status().ended)
    return approval
