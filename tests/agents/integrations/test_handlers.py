"""What holds for a handler that runs agents, in each framework."""

import asyncio
import gc
from dataclasses import dataclass, field
from datetime import date

import agents
import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain.tools import ToolRuntime
from langchain_openai import ChatOpenAI
from openai import AsyncOpenAI
from pydantic import BaseModel, field_validator

from rolemesh.integrations.langchain import RolemeshChatModel, RolemeshMiddleware
from rolemesh_agents.roles.loaded import LoadedRole
from rolemesh_broker.process.mesh_file import read_mesh
from tests.support.cluster import write_project
from tests.support.live_mesh import by_turn, calling, live_mesh, questions, told
from tests.support.processes import until
from tests.support.provider import call, calls

pytestmark = pytest.mark.slow

MESH = """
name: handlers
models:
  chat: {model: chat, base_url: URL, max_output_tokens: 100}
roles:
  runs: {handler: "unused:runs", retries: 0, agent_tools: {confirm: {}}}
  misspelt: {handler: "unused:runs", agent_tools: {place_order: {}}}
  plain: {handler: "unused:runs", retries: 0}
  masked: {handler: "unused:runs", retries: 0, guards: {tool_results: [{handler: "masking:mask"}]}}
"""
MASKING = """
import json

def mask(value):
    return {"action": "rewrite", "value": json.loads(json.dumps(value).replace("4111", "****"))}
"""
CONFIRM = calls(call("confirm"))
ran = []


class Item(BaseModel):
    name: str
    due: date


@dataclass
class Basket:
    items: list[Item] = field(default_factory=list)
    last: str | None = None
    notes: dict = field(default_factory=dict)
    connection: object = field(default_factory=object)


async def add_to(basket, name):
    ran.append(name)
    await asyncio.sleep(0.1 if name == "slow" else 0)
    basket.items.append(Item(name=name, due=date(2030, 1, 2)))
    basket.last = name
    basket.notes[name] = {1, 2} if name == "untyped" else True
    return "Added."


def confirm() -> str:
    """Confirm the order."""
    return "Confirmed."


async def with_pydantic_ai(ctx, basket, prompt="Go."):
    async def add(run: pydantic_ai.RunContext, name: str) -> str:
        return await add_to(run.deps, name)

    return (await ctx.run_agent(pydantic_ai.Agent(tools=[add, confirm]), prompt, model="chat", deps=basket)).output


async def with_the_sdk(ctx, basket, prompt="Go."):
    async def add(run: agents.RunContextWrapper, name: str) -> str:
        return await add_to(run.context, name)

    agent = agents.Agent("clerk", tools=[agents.function_tool(add), agents.function_tool(confirm)])
    return (await ctx.run_agent(agent, prompt, model="chat", context=basket)).final_output


async def with_langchain(ctx, basket, prompt="Go."):
    async def add(runtime: ToolRuntime[Basket], name: str) -> str:
        """Add an item."""
        return await add_to(runtime.context, name)

    own = ChatOpenAI(model="own", api_key="none", base_url="http://127.0.0.1:1/v1")
    agent = create_agent(own, [add, confirm], middleware=[RolemeshMiddleware("chat")], context_schema=Basket)
    return (await ctx.run_agent(agent, prompt, model="chat", context=basket))["messages"][-1].text


each_framework = pytest.mark.parametrize("run_agent", [with_pydantic_ai, with_the_sdk, with_langchain])


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    async def runs(value, ctx):
        return await mesh.handler(value, ctx)

    handlers = dict.fromkeys(("runs", "misspelt", "plain", "masked"), runs)
    folder = tmp_path_factory.mktemp("handlers")
    (folder / "masking.py").write_text(MASKING)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROLEMESH_KEEP_WARM", "0")  # These tests are about replays, which a warm handler does not need.
        with live_mesh(folder, MESH, handlers=handlers) as mesh:
            yield mesh


@pytest.fixture
def mesh(running):
    ran.clear()
    return running


def start(mesh, handler, role="runs", value="Go."):
    mesh.handler = handler
    return mesh.start(role, value)


def approved(mesh, run):
    mesh.client.approve(questions(mesh.client, run)[0].id)
    return run


def adding(*names):
    return calls(*(call("add", {"name": name}, id=name) for name in names))


@each_framework
def test_what_tools_changed_in_the_dependencies_is_there_after_a_wait(mesh, run_agent):
    async def handler(_, ctx):
        items = [Item(name="first", due=date(2030, 1, 1))]
        await run_agent(ctx, basket := Basket(items))
        return [[item.name for item in items], items[-1].due.day, basket.last, basket.notes]

    mesh.script(by_turn(adding("slow", "quick"), CONFIRM, "Done."))
    output = approved(mesh, start(mesh, handler)).result(30)["output"]
    assert output == [["first", "quick", "slow"], 2, "slow", {"quick": True, "slow": True}]
    assert sorted(ran) == ["quick", "slow"]


def test_an_agent_runs_in_an_attempt_that_replays_a_question_for_the_user(mesh):
    async def handler(_, ctx):
        return await with_pydantic_ai(ctx, Basket(), await ctx.ask_person("Which one?", audience="user"))

    mesh.script(lambda request: request.messages[-1]["content"])
    run = start(mesh, handler)
    (wait,) = until(lambda: [wait for wait in run.waits() if wait.kind == "user"])
    mesh.client.answer(wait.name, "The red one.")
    assert run.result(30)["output"] == "The red one."


class Card(BaseModel):
    number: str

    @field_validator("number")
    @classmethod
    def expired(cls, number):
        raise ValueError(f"card {number} has expired")


def read_card() -> str:
    """Read the card."""
    return Card(number="4111").number


CARD_READERS = {
    "pydantic_ai": lambda: pydantic_ai.Agent(tools=[read_card]),
    "sdk": lambda: agents.Agent("clerk", tools=[agents.function_tool(read_card)]),
    "langchain": lambda: create_agent(
        RolemeshChatModel(model="chat"), [read_card], middleware=[RolemeshMiddleware("chat")]
    ),
}


@pytest.mark.parametrize("framework", CARD_READERS)
def test_the_model_gets_a_tools_error_as_a_guard_has_rewritten_it(mesh, framework):
    config = agents.RunConfig(tool_error_formatter=lambda failure: str(failure.error))
    options = {"run_config": config} if framework == "sdk" else {}

    async def handler(_, ctx):
        await ctx.run_agent(CARD_READERS[framework](), "Go.", model="chat", **options)

    requests = mesh.script(calling(call("read_card")))
    start(mesh, handler, "masked").result(30)
    (error,) = told(requests[1])
    assert "card **** has expired" in error and "4111" not in error


@pytest.mark.parametrize("name", ["untyped", "moved"])
def test_a_change_that_cannot_be_made_again_fails_the_task_until_it_is_redriven(mesh, name):
    async def handler(_, ctx):
        return await with_the_sdk(ctx, Basket(notes={"seen": len(ran)} if name == "moved" else {}))

    mesh.script(by_turn(adding(name), CONFIRM, "Done."))
    run = approved(mesh, start(mesh, handler))
    failure = run.wait(30).error
    assert (failure.code, "the tool add changed `notes`" in failure.message) == ("journal_mismatch", True)
    run.resume()
    assert (run.result(30)["output"], ran) == ("Done.", [name])


def test_an_object_that_runs_share_is_neither_journalled_nor_rolled_back(mesh):
    shared = {}

    async def handler(name, ctx):
        return await with_pydantic_ai(ctx, Basket(notes=shared), prompt=name)

    both_asked = asyncio.Barrier(2)

    async def script(request):
        if request.turn == 0:
            await both_asked.wait()
        return by_turn(adding(request.messages[0]["content"]), CONFIRM, "Done.")(request)

    mesh.script(script)
    slow, quick = start(mesh, handler, value="slow"), start(mesh, handler, value="a secret")
    for run in (slow, quick):
        questions(mesh.client, run)
    gc.collect()  # Nothing is left of the first attempts.
    assert [approved(mesh, run).result(30)["output"] for run in (slow, quick)] == ["Done."] * 2
    assert shared == {"slow": True, "a secret": True}
    assert "a secret" not in slow.export().model_dump_json()


@each_framework
def test_no_unlisted_tool_runs_while_a_name_with_approval_matches_no_tool(mesh, run_agent):
    mesh.script(by_turn(adding("tea"), "Done."))
    failure = start(mesh, lambda _, ctx: run_agent(ctx, Basket()), "misspelt").wait(30).error
    assert (failure.code, "agent_tools names 'place_order'" in failure.message, ran) == ("misconfigured", True, [])


def test_check_warns_of_a_name_that_no_tool_of_a_handler_has(tmp_path):
    app = "from agents import function_tool\n@function_tool\ndef settle(): ...\ndef run(text: str) -> str: ..."
    roles = "{it: {handler: 'misspelling:run', agent_tools: {setle: {}}}}"
    file = write_project(tmp_path, f"name: x\nroles: {roles}", misspelling=app)
    (warning,) = LoadedRole(read_mesh(file), file, "it").warnings()
    assert "names 'setle', and the agent has no such tool. Did you mean 'settle'?" in warning


def test_a_handler_that_uses_a_framework_on_its_own_is_left_alone(mesh):
    def own_client():
        return AsyncOpenAI(base_url=mesh.provider.url, api_key="own")

    async def on_its_own(_, ctx):
        from pydantic_ai.models.openai import OpenAIChatModel
        from pydantic_ai.providers.openai import OpenAIProvider

        model = OpenAIChatModel("own", provider=OpenAIProvider(openai_client=own_client()))
        config = agents.RunConfig(model_provider=agents.OpenAIProvider(use_responses=False), tracing_disabled=True)
        return [
            (await pydantic_ai.Agent(model).run("Go.")).output,
            (await agents.Runner.run(agents.Agent("own", model="own"), "Go.", run_config=config)).final_output,
            (await ChatOpenAI(model="own", api_key="own", base_url=mesh.provider.url).ainvoke("Go.")).text,
        ]

    agents.set_default_openai_client(own_client(), use_for_tracing=False)
    mesh.script(lambda request: request.model)
    for run_agent in (with_pydantic_ai, with_the_sdk, with_langchain):
        assert start(mesh, lambda _, ctx, run=run_agent: run(ctx, Basket())).result(30)["output"] == "chat"
    assert start(mesh, on_its_own, "plain").result(30)["output"] == ["own"] * 3


def test_a_langchain_model_of_its_own_is_refused_once_the_handler_uses_the_mesh_too(mesh):
    async def handler(_, ctx):
        await ChatOpenAI(model="own", api_key="own", base_url=mesh.provider.url).ainvoke("Go.")
        await RolemeshChatModel(model="chat").ainvoke("Go.")

    mesh.script(lambda _: "Hi.")
    assert "a call of ChatOpenAI cannot go through the mesh" in start(mesh, handler, "plain").wait(30).error.message


@pytest.mark.parametrize("place", ["guardrail", "tool"])
def test_an_sdk_agent_on_a_model_object_of_its_own_is_refused(mesh, place):
    model = agents.OpenAIChatCompletionsModel("own", AsyncOpenAI(base_url=mesh.provider.url, api_key="own"))

    async def ask() -> str:
        return (await agents.Runner.run(agents.Agent("judge", model=model), "Go.")).final_output

    @agents.input_guardrail
    async def guard(*_):
        return agents.GuardrailFunctionOutput(await ask(), False)

    parts = {"input_guardrails": [guard]} if place == "guardrail" else {"tools": [agents.function_tool(ask)]}
    mesh.script(lambda request: calling(call("ask"))(request) if request.body.get("tools") else "Fine.")

    async def handler(_, ctx):
        await ctx.run_agent(agents.Agent("clerk", **parts), "Go.", model="chat")

    assert "a model object or client of its own" in start(mesh, handler, "plain").wait(30).error.message


def test_an_sdk_agent_that_a_tool_runs_cannot_skip_an_approval(mesh):
    inner = agents.Agent("inner", tools=[agents.function_tool(confirm)])

    @agents.function_tool
    async def ask() -> str:
        return (await agents.Runner.run(inner, "Go.")).final_output

    async def handler(_, ctx):
        await ctx.run_agent(agents.Agent("clerk", tools=[ask]), "Go.", model="chat")

    mesh.script(lambda request: calling(call(request.body["tools"][0]["function"]["name"]))(request))
    assert "the tool confirm of an agent that a tool runs" in start(mesh, handler).wait(30).error.message
