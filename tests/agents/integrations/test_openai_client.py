"""`ctx.openai` with the real SDK and with LangChain's use of it, on a provider over HTTP."""

import asyncio
import inspect
import threading

import pytest
from pydantic import BaseModel

from rolemesh import RunFailed
from rolemesh.testing import Harness, ScriptedModel
from rolemesh_agents.roles.streams import AttemptStreams
from tests.support.cluster import rolemesh, write_project
from tests.support.live_mesh import calling, live_mesh, questions
from tests.support.provider import answer, broken, call, error, in_turn, text

MESH = """
name: clients
models:
  chat: {model: m, base_url: URL, max_output_tokens: 100}
  first: {model: first, base_url: URL, fallback: [chat]}
tools:
  refund: {handler: "unused:refund", approval: required}
roles:
  waits: {handler: "unused:waits", tools: [refund], retries: 1, stream: true}
  blocks: {handler: "unused:blocks", tools: [refund], retries: 0, stream: true}
workflows:
  poor: {budget: {tokens: 20}, steps: {one: {role: waits}}}
"""
HELLO = [{"role": "user", "content": "Hello."}]
FIND = {"name": "find", "parameters": {"type": "object", "properties": {"id": {"type": "integer"}}}}


class City(BaseModel):
    name: str


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    async def waits(_, ctx):
        return await running.handler(ctx)

    def blocks(_, ctx):
        return running.handler(ctx)

    def refund() -> str:
        return "refunded"

    stand_ins = {"handlers": {"waits": waits, "blocks": blocks}, "tools": {"refund": refund}}
    with live_mesh(tmp_path_factory.mktemp("clients"), MESH, **stand_ins) as running:
        yield running


def start(mesh, handler):
    mesh.handler = handler
    return mesh.start("waits" if inspect.iscoroutinefunction(handler) else "blocks")


def output(mesh, handler):
    return start(mesh, handler).result(60)["output"]


def failure(mesh, handler):
    with pytest.raises(RunFailed) as failed:
        start(mesh, handler).result(60)
    return failed.value.error


def test_a_call_has_its_own_settings_and_nothing_from_the_environment(mesh, monkeypatch):
    for name in ("API_KEY", "ORG_ID", "BASE_URL"):
        monkeypatch.setenv(f"OPENAI_{name}", "ambient")
    sent = mesh.script(lambda _: text("Hi.", usage=(7, 2)))

    async def handler(ctx):
        create = ctx.openai("chat").chat.completions.create
        done = await create(model="gpt", messages=HELLO, temperature=0.5, max_tokens=9, stop="END", presence_penalty=1)
        return [done.choices[0].message.content, done.usage.total_tokens]

    run = start(mesh, handler)
    assert run.result(60)["output"] == ["Hi.", 9]
    assert run.info().usage.tokens == 9
    expected = {"model": "m", "temperature": 0.5, "max_tokens": 9, "stop": ["END"], "presence_penalty": 1}
    assert expected.items() <= sent[0].body.items()
    assert "ambient" not in str(sent[0].headers)


def test_a_sync_handler_streams_through_the_workers_loop(mesh, monkeypatch):
    threads = []
    open_stream = AttemptStreams.open

    def noting_thread(streams):
        threads.append(threading.current_thread().name)
        return open_stream(streams)

    def handler(ctx):
        with ctx.openai("chat", sync=True).chat.completions.stream(model="m", messages=HELLO) as stream:
            return stream.get_final_completion().choices[0].message.content

    monkeypatch.setattr(AttemptStreams, "open", noting_thread)
    mesh.script(lambda _: "Hi.")
    assert ("".join(event.text for event in start(mesh, handler).stream()), threads) == ("Hi.", ["handlers"])


def test_parse_gets_bare_json_from_any_model(mesh):
    mesh.script(lambda _: 'Here it is:\n```json\n{"name": "Oslo"}\n```')

    async def handler(ctx):
        client = ctx.openai("chat")
        completion = await client.chat.completions.parse(model="m", messages=HELLO, response_format=City)
        response = await client.responses.parse(model="m", input="Hello.", text_format=City)
        return [completion.choices[0].message.parsed, response.output_parsed]

    assert output(mesh, handler) == [{"name": "Oslo"}] * 2


async def loop_on_completions(ctx):
    messages = list(HELLO)
    while True:
        tools = [{"type": "function", "function": FIND}]
        async with ctx.openai("chat").chat.completions.stream(model="m", messages=messages, tools=tools) as stream:
            message = (await stream.get_final_completion()).choices[0].message
        if not message.tool_calls:
            return message.content
        result = await ctx.tool("refund")
        messages += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": result}]


def loop_on_responses(ctx):
    items = list(HELLO)
    while True:
        tools = [{"type": "function", **FIND}]
        with ctx.openai("chat", sync=True).responses.stream(model="m", input=items, tools=tools) as stream:
            response = stream.get_final_response()
        if response.output_text:
            return response.output_text
        result = {"call_id": response.output[0].call_id, "output": asyncio.run(ctx.tool("refund"))}
        items += [*response.output, {"type": "function_call_output", **result}]


@pytest.mark.parametrize("handler", [loop_on_completions, pytest.param(loop_on_responses, marks=pytest.mark.slow)])
def test_a_streamed_tool_loop_is_replayed_after_a_wait(mesh, handler):
    sent = mesh.script(calling(call("find", {"id": 1}, id="theirs", extra_content={"signature": "s"})))
    run = start(mesh, handler)
    mesh.client.approve(questions(mesh.client, run)[0].id)
    assert run.result(60)["output"] == "Done."
    assert len(sent) == 2
    assert sent[1].messages[-2]["tool_calls"][0]["extra_content"] == {"signature": "s"}
    assert sent[1].messages[-1]["content"] == "refunded"


def test_a_broken_stream_leaves_the_caller_and_the_readers_with_the_fallback_alone(mesh):
    mesh.script(lambda request: broken(text("Wrong " * 50)) if request.model == "first" else "Right.")

    async def handler(ctx):
        chunks = await ctx.openai("first").chat.completions.create(model="m", messages=HELLO, stream=True)
        return "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])

    run = start(mesh, handler)
    shown = ""
    for event in run.stream():
        if event.type in ("delta", "reset"):
            shown = shown + event.text if event.type == "delta" else ""
    assert shown == run.result(60)["output"] == "Right."


def test_the_sdk_neither_retries_nor_times_out(mesh):
    sent = mesh.script(in_turn(error(500), text("Late.", delay=0.1)))
    attempts = []

    async def handler(ctx):
        attempts.append(ctx.attempt)
        client = ctx.openai("chat").with_options(max_retries=5, timeout=0.01)
        return (await client.responses.create(model="m", input="Hello.")).output_text

    assert output(mesh, handler) == "Late."
    assert (len(sent), attempts) == (2, [1, 2])


def test_a_library_cannot_hide_that_the_budget_is_spent(mesh):
    sent = mesh.script(lambda _: "Hi.")

    async def handler(ctx):
        try:
            await ctx.openai("chat").with_options(max_retries=5).responses.create(model="m", input="Hello.")
        except BaseException:  # noqa: BLE001 - as a careless library would
            return "A default."

    mesh.handler = handler
    assert mesh.client.submit("poor").wait(60).error.code == "budget_exceeded"
    assert not sent


def test_a_cut_off_reply_is_reported_to_the_caller(mesh):
    mesh.script(lambda _: text("Hal", finish_reason="length"))

    async def handler(ctx):
        return (await ctx.openai("chat").chat.completions.create(model="m", messages=HELLO)).choices[0].finish_reason

    assert output(mesh, handler) == "length"


def test_other_endpoints_are_refused_whatever_the_address(mesh):
    sent = mesh.script(lambda _: "Hi.")

    async def handler(ctx):
        await ctx.openai("chat").with_options(base_url=mesh.provider.url).embeddings.create(model="m", input="Hello.")

    refused = failure(mesh, handler)
    assert (refused.code, sent) == ("misconfigured", [])
    assert "POST /v1/embeddings" in refused.message


def test_a_sync_client_does_not_block_the_loop(mesh):
    async def handler(ctx):
        ctx.openai("chat", sync=True).responses.create(model="m", input="Hello.")

    assert "asyncio.to_thread" in failure(mesh, handler).message


@pytest.mark.slow
@pytest.mark.parametrize("use_responses_api", [False, True])
def test_langchain_uses_the_http_clients(mesh, use_responses_api):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    def find(id: int) -> str:
        """Find an order."""
        return f"order {id}"

    async def handler(ctx):
        clients = {"http_client": ctx.http_client("chat", sync=True), "http_async_client": ctx.http_client("chat")}
        model = ChatOpenAI(
            model="chat",
            api_key="unused",
            base_url=mesh.provider.url,
            use_responses_api=use_responses_api,
            **clients,
        )
        mesh.script(calling(call("find", {"id": 7})))
        state = await create_agent(model, [find], name="finder").ainvoke({"messages": HELLO})
        mesh.script(lambda _: answer({"name": "Oslo"}))
        city = await model.with_structured_output(City).ainvoke(state["messages"] + HELLO)
        pieces = [piece.text async for piece in model.astream("Hello.")]
        blocking = await asyncio.to_thread(model.invoke, "Hello.")
        return [[message.text for message in state["messages"][2:]], city.name, "".join(pieces), blocking.text]

    assert output(mesh, handler) == [["order 7", "Done."], "Oslo", '{"name": "Oslo"}', '{"name": "Oslo"}']


@pytest.mark.slow
def test_a_replay_in_a_new_process_runs_the_handler_again(tmp_path):
    app = """
        async def ask(question: str, ctx) -> str:
            return (await ctx.openai("chat").responses.create(model="m", input=question)).output_text
    """
    text = """
        name: asking
        models: {chat: {model: m, base_url: "http://127.0.0.1:1/v1"}}
        roles: {it: {handler: "asking:ask"}}
        workflows: {it: {steps: {it: {role: it}}}}
    """
    with Harness(write_project(tmp_path, text, asking=app), models={"chat": ScriptedModel("Hi.")}) as harness:
        run = harness.client.submit("it", "Hello.")
        run.result(30)
        (tmp_path / "run.json").write_text(run.export().model_dump_json())
    assert rolemesh("runs", "replay", "run.json", cwd=tmp_path).stderr.strip() == "No divergence."
