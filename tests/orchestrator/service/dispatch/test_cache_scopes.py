"""A cached result that depended on a run's metadata or thread goes only to runs with the same values."""

import asyncio

import pytest

from rolemesh import PermanentError, RunFailed
from rolemesh.testing import Harness
from tests.support.cluster import write_project

ROLES = ["direct", "threaded", "by_tool", "by_delegate", "by_checkpoint", "by_guard", "shared", "together", "fragile"]
MESH = """
    name: scoped
    tools:
      whose: {handler: "scoped_tools:whose", effect: read}
    roles:
      direct: {handler: "x:y"}
      threaded: {handler: "x:y"}
      by_tool: {handler: "x:y", tools: [whose], delegates: [shared]}
      by_delegate: {handler: "x:y", delegates: [by_tool]}
      by_checkpoint: {handler: "x:y", delegates: [shared]}
      by_guard: {handler: "x:y", guards: {output: [{handler: "scoped_tools:sign"}]}}
      shared: {handler: "x:y", delegates: [plain]}
      plain: {handler: "x:y"}
      together: {handler: "x:y"}
      fragile: {handler: "x:y"}
    workflows:
      stale: {steps: {s: {role: fragile, on_error: cached}}, output: "{{ steps.s.output }}"}
""" + "".join(
    f'      {role}: {{steps: {{s: {{role: {role}, cache: 1h}}}}, output: "{{{{ steps.s.output }}}}"}}\n'
    for role in ROLES
)
TOOLS = """
    from rolemesh import Verdict

    def whose(ctx):
        return ctx.metadata.get("customer")

    def sign(text, ctx):
        return Verdict(action="rewrite", value=ctx.metadata.get("customer", "") or None)
"""


async def by_tool(value, ctx):
    customer = await ctx.tool("whose")
    await ctx.delegate("shared", value)  # The attempt that answers only replays the tool.
    return customer


async def by_checkpoint(value, ctx):
    customer = await ctx.checkpoint("customer", lambda: ctx.metadata.get("customer"))
    await ctx.delegate("shared", value)
    return customer


async def by_delegate(value, ctx):
    return await ctx.delegate("by_tool", value)


async def shared(value, ctx):
    return await ctx.delegate("plain", value)


class Together:
    """After the first, each call answers only once another is running too."""

    def __init__(self):
        self.first, self.both = True, asyncio.Barrier(2)

    async def __call__(self, _, ctx):
        first, self.first = self.first, False
        if not first:
            await self.both.wait()
        return ctx.metadata["customer"]


broken = []


def fragile(_, ctx):
    if broken:
        raise PermanentError("it is down")
    return ctx.metadata["customer"]


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    handlers = {
        "direct": lambda _, ctx: ctx.metadata.get("customer"),
        "threaded": lambda _, ctx: ctx.thread,
        "by_guard": lambda _: "unsigned",
        "plain": lambda value: value,
        "together": Together,
        **{each.__name__: each for each in (by_tool, by_delegate, by_checkpoint, shared, fragile)},
    }
    with Harness(write_project(tmp_path_factory.mktemp("scoped"), MESH, scoped_tools=TOOLS), handlers=handlers) as mesh:
        yield mesh


def ask(mesh, workflow, **options):
    """The output, and whether it came from the cache."""
    run = mesh.client.submit(workflow, "Balance?", **options)
    return run.result(30), run.steps()[0].cached


@pytest.mark.parametrize("role", ["direct", "by_tool", "by_delegate", "by_checkpoint", "by_guard"])
def test_a_cached_result_that_read_metadata_goes_only_to_runs_with_the_same(mesh, role):
    asked = [("one", "a"), ("two", "a"), ("one", "b")]
    answers = [ask(mesh, role, metadata={"customer": customer}, thread=thread) for customer, thread in asked]
    assert answers == [("one", False), ("two", False), ("one", True)]
    assert ask(mesh, role) == (None, False)


def test_a_cached_result_that_read_the_thread_stays_in_it(mesh):
    answers = [ask(mesh, "threaded", thread=thread, metadata={"n": n}) for n, thread in enumerate("cdc")]
    assert answers == [("c", False), ("d", False), ("c", True)]


def test_a_cached_result_that_read_neither_is_shared(mesh):
    answers = [ask(mesh, "shared", metadata={"customer": name}, thread=name) for name in ("one", "two")]
    assert answers == [("Balance?", False), ("Balance?", True)]


def test_customers_with_the_same_input_do_not_wait_for_one_another(mesh):
    runs = [mesh.client.submit("together", metadata={"customer": name}) for name in "abc"]
    assert [run.result(30) for run in runs] == list("abc")


def test_a_stale_result_is_not_another_customers(mesh):
    assert mesh.run("stale", metadata={"customer": "one"}) == "one"
    broken.append(True)
    assert mesh.run("stale", metadata={"customer": "one"}) == "one"
    with pytest.raises(RunFailed, match="it is down"):
        mesh.run("stale", metadata={"customer": "two"})
