"""The features of the OpenAI Agents SDK, with the real library on a provider over HTTP."""

import asyncio
import copy
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date

import agents
import psutil
import pytest
from agents import Agent, GuardrailFunctionOutput, ModelSettings, RunContextWrapper, Runner, function_tool, handoff
from agents.extensions.handoff_filters import remove_all_tools
from agents.mcp import MCPServerStdio
from pydantic import BaseModel

from rolemesh import RetryableError, RunFailed
from rolemesh_agents.integrations.frameworks import adapter_for
from rolemesh_protocol.errors import InvalidMesh
from tests.agents.tools import mcp_server
from tests.support.live_mesh import by_turn, calling, live_mesh, questions, told
from tests.support.provider import answer, call, calls, in_turn, text

pytestmark = pytest.mark.slow

MESH = """
name: sdk
models:
  chat: {model: m, base_url: URL, max_output_tokens: 100}
roles:
  runs: {handler: "unused:runs", retries: 1, stream: true}
  typed: {agent: "team:typed", model: chat}
  guarded: {agent: "team:guarded", model: chat, stream: true}
  circling:
    agent: team:ping
    model: chat
    max_tool_calls: 3
  ruled:
    agent: team:payer
    model: chat
    agent_tools: {pay: {approval: {when: "{{ args.all == true }}"}}}
workflows:
  poor: {budget: {tokens: 1000}, steps: {one: {role: runs}}}
"""
TEAM = """
from agents import Agent, GuardrailFunctionOutput, function_tool, output_guardrail

@output_guardrail
def polite(context, agent, output):
    return GuardrailFunctionOutput(None, "rude" in output)

@function_tool
def pay(all: bool) -> str:
    return "paid"

typed = Agent("typed", model="gpt-5", output_type=list[int])
guarded = Agent("guarded", output_guardrails=[polite])
payer = Agent("payer", tools=[pay])
ping, pong = Agent("ping", instructions="ping"), Agent("pong", instructions="pong")
ping.handoffs, pong.handoffs = [pong], [ping]
"""
acted = []


class Order(BaseModel):
    id: int
    due: date


@function_tool
def find(id: int) -> Order:
    acted.append(f"find {id}")
    return Order(id=id, due=date(2030, 1, 2))


async def is_large(_context, arguments, _call_id):
    return arguments["amount"] > 100


@function_tool(needs_approval=is_large)
def refund(amount: int) -> str:
    acted.append(f"refund {amount}")
    return "refunded"


@contextmanager
def sdk_mesh(folder):
    async def runs(_, ctx):
        mesh.result = await ctx.run_agent(mesh.agent, "Go.", model="chat", **mesh.options)
        return mesh.result.final_output

    (folder / "team.py").write_text(TEAM)
    with live_mesh(folder, MESH, handlers={"runs": runs}) as mesh:
        yield mesh


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with sdk_mesh(tmp_path_factory.mktemp("sdk")) as mesh:
        yield mesh


@pytest.fixture
def mesh(running):
    acted.clear()
    return running


def start(mesh, agent, workflow="_runs", **options):
    mesh.agent, mesh.options = agent, options
    return mesh.client.submit(workflow)


def output(run):
    return run.result(60)["output"]


def failure(run):
    with pytest.raises(RunFailed) as failed:
        run.result(60)
    return failed.value.error


def approve(mesh, run):
    (question,) = questions(mesh.client, run)
    mesh.client.approve(question.id)
    return question


def by_agent(**scripts):
    """Each agent's instructions are its name."""
    return lambda request: scripts[request.messages[0]["content"].split()[0]](request)


def test_an_agent_keeps_its_instructions_context_settings_and_typed_results(mesh):
    @dataclass
    class Customer:
        name: str

    @function_tool
    def whoami(context: RunContextWrapper[Customer]) -> str:
        return context.context.name

    seen = []

    @agents.tool_output_guardrail
    def note(data):
        seen.append(data.output)
        return agents.ToolGuardrailFunctionOutput.allow()

    noted = copy.copy(find)
    noted.tool_output_guardrails = [note]
    agent = Agent(
        "clerk",
        instructions=lambda context, _: f"You serve {context.context.name}.",
        tools=[noted, whoami, refund],
        model_settings=ModelSettings(temperature=0.2, max_tokens=50, tool_choice="find"),
        output_type=Order,
    )
    before = dict(vars(agent)), dict(vars(refund))
    made = calls(call("find", {"id": 7}), call("whoami", id="b"), call("refund", {"amount": 500}, id="c"))
    sent = mesh.script(by_turn(made, answer({"id": 7, "due": "2030-01-02"})))
    run = start(mesh, agent, context=Customer("Ada"))
    assert approve(mesh, run).arguments == {"amount": 500}
    order = Order(id=7, due=date(2030, 1, 2))
    assert output(run) == {"id": 7, "due": "2030-01-02"}
    assert (acted, seen, len(sent)) == (["find 7", "refund 500"], [order, order], 2)
    assert told(sent[1]) == [str(order), "Ada", "refunded"]
    assert sent[0].messages[0]["content"].startswith("You serve Ada.")
    assert (sent[0].body["temperature"], sent[0].body["max_tokens"]) == (0.2, 50)
    assert [request.body.get("tool_choice") for request in sent] == ["required", "auto"]
    assert mesh.result.context_wrapper.usage.total_tokens == mesh.provider.tokens
    assert (dict(vars(agent)), dict(vars(refund))) == before


def test_a_small_call_needs_no_approval_and_a_rejection_is_told_to_the_model(mesh):
    sent = mesh.script(calling(call("refund", {"amount": 5}), call("refund", {"amount": 500}, id="b")))
    run = start(mesh, Agent("clerk", tools=[refund]))
    mesh.client.reject(questions(mesh.client, run)[0].id, note="Too much.")
    assert (output(run), acted) == ("Done.", ["refund 5"])
    assert "Too much." in told(sent[1])[1]


def test_a_rule_is_not_evaded_by_arguments_that_the_tool_would_convert(mesh):
    mesh.script(calling(call("pay", {"all": "true"}), call("pay", {"all": False}, id="b")))
    run = mesh.start("ruled")
    assert approve(mesh, run).arguments == {"all": "true"}
    assert output(run) == "Done."


def test_a_handoff_object_leads_to_journalled_tools(mesh):
    billing = Agent("billing", instructions="billing", tools=[find, refund])
    triage = Agent("triage", instructions="triage", handoffs=[handoff(billing, input_filter=remove_all_tools)])
    billing.handoffs = [triage]
    work = by_turn(calls(call("find", {"id": 1})), calls(call("refund", {"amount": 500})), "Done.")
    sent = mesh.script(by_agent(triage=calling(call("transfer_to_billing")), billing=work))
    run = start(mesh, triage)
    approve(mesh, run)
    assert (output(run), acted, len(sent)) == ("Done.", ["find 1", "refund 500"], 4)
    assert mesh.result.last_agent.name == "billing"

    mesh.script(calling(call("find", {"id": 2})))
    again = start(mesh, mesh.result.last_agent)
    assert output(again) == "Done."
    assert acted[2:] == ["find 2"]


def test_an_agent_that_is_a_tool_has_its_own_calls_journalled(mesh):
    billing = Agent("billing", instructions="billing", tools=[find, refund], output_type=Order)
    writer = Agent("writer", instructions="writer")
    events = []
    tools = [billing.as_tool("bill", "Bill."), writer.as_tool("write", "Write.", on_stream=events.append)]
    work = by_turn(
        calls(call("find", {"id": 1})), calls(call("refund", {"amount": 500})), '{"id":1,"due":"2030-01-02"}'
    )
    boss = calling(call("bill", {"input": "Refund."}), call("write", {"input": "A poem."}, id="b"))
    sent = mesh.script(by_agent(boss=boss, billing=work, writer=lambda _: "Roses."))
    run = start(mesh, Agent("boss", instructions="boss", tools=tools))
    assert approve(mesh, run).tool == "refund"
    assert (output(run), acted, len(sent)) == ("Done.", ["find 1", "refund 500"], 6)
    assert told(sent[-1]) == [str(Order(id=1, due=date(2030, 1, 2))), "Roses."]
    assert events


def test_an_extractor_that_would_miss_the_tool_calls_is_refused(mesh):
    async def count(result):
        return str(len(result.new_items))

    tool = Agent("billing", instructions="billing", tools=[find]).as_tool("bill", "", custom_output_extractor=count)
    mesh.script(by_agent(boss=calling(call("bill", {"input": "Find."})), billing=calling(call("find", {"id": 1}))))
    assert "custom_output_extractor" in failure(start(mesh, Agent("boss", instructions="boss", tools=[tool]))).message


def test_a_failure_function_gets_the_errors_of_the_tool_and_never_those_of_the_mesh(mesh):
    @function_tool(failure_error_function=lambda _, error: f"Sorry: {error}")
    def explained() -> str:
        raise ValueError("no stock")

    @function_tool(output_type=Order)
    def hidden(id: int) -> Order:
        return Order(id=1 // id, due=date(2030, 1, 2))

    made = call("explained"), call("hidden", {"id": 0}, id="b"), call("find", "not JSON", id="c")
    sent = mesh.script(calling(*made, call("hidden", {"id": 1}, id="d")))
    assert output(start(mesh, Agent("clerk", tools=[explained, hidden, find]))) == "Done."
    default = agents.default_tool_error_function(None, None)
    assert told(sent[1]) == ["Sorry: no stock", default, default, '{"id":1,"due":"2030-01-02"}']

    tool = Agent("inner").as_tool("ask", "", failure_error_function=lambda *_: "Never mind.")
    sent = mesh.script(lambda _: calls(call("ask", {"input": "Go."}), usage=(950, 10)))
    run = start(mesh, Agent("boss", tools=[tool], tool_use_behavior="stop_on_first_tool"), "poor")
    assert (failure(run).code, len(sent)) == ("budget_exceeded", 1)


def test_a_tool_can_fail_the_task_or_ask_for_a_retry(mesh):
    @function_tool(failure_error_function=None)
    def strict() -> str:
        raise ValueError("no stock")

    @function_tool
    def busy() -> str:
        acted.append("busy")
        if len(acted) == 1:
            raise RetryableError("later")
        return "free"

    mesh.script(calling(call("strict")))
    failed = failure(start(mesh, Agent("clerk", tools=[strict])))
    assert (failed.code, "no stock" in failed.message) == ("tool_error", True)
    sent = mesh.script(calling(call("busy")))
    assert output(start(mesh, Agent("clerk", tools=[busy]))) == "Done."
    assert (len(sent), told(sent[1])) == (2, ["free"])


def test_the_timeout_and_retries_of_an_agent_do_not_pay_twice(mesh):
    retry = agents.ModelRetrySettings(max_retries=3, policy=lambda _: True)
    sent = mesh.script(lambda _: text("Late.", delay=0.1))
    assert output(start(mesh, Agent("clerk", model_settings=ModelSettings(timeout=0.01, retry=retry)))) == "Late."
    assert len(sent) == 1


def test_the_timeout_of_a_tool_applies(mesh):
    @function_tool(timeout=0.01)
    async def slow() -> str:
        await asyncio.sleep(60)

    sent = mesh.script(calling(call("slow")))
    assert output(start(mesh, Agent("clerk", tools=[slow]))) == "Done."
    assert "timed out" in told(sent[1])[0]


def test_an_agent_inside_a_guardrail_is_metered_and_replayed(mesh):
    judge = Agent("judge", instructions="judge", output_type=bool)

    @agents.input_guardrail
    async def on_topic(_context, _agent, given):
        return GuardrailFunctionOutput(None, not (await Runner.run(judge, given)).final_output)

    script = by_agent(judge=lambda _: answer({"response": True}), clerk=calling(call("refund", {"amount": 500})))
    sent = mesh.script(script)
    run = start(mesh, Agent("clerk", instructions="clerk", tools=[refund], input_guardrails=[on_topic]))
    approve(mesh, run)
    assert (output(run), len(sent)) == ("Done.", 3)
    assert run.info().usage.tokens == mesh.provider.tokens
    assert not any("reasoning_effort" in request.body for request in sent)

    judge.tools = [find]
    assert "the tool find" in failure(start(mesh, mesh.agent)).message


def test_text_that_a_guardrail_refuses_is_never_streamed(mesh):
    mesh.script(lambda _: text("A rude word.", delay=0.05))
    run = mesh.start("guarded")
    assert not [event for event in run.stream() if event.type == "delta"]
    failed = failure(run)
    assert (failed.code, "polite" in failed.message) == ("blocked", True)


def test_a_role_asks_again_after_an_invalid_answer(mesh):
    sent = mesh.script(in_turn("One and two.", answer({"response": [1, 2]})))
    assert output(mesh.start("typed")) == [1, 2]
    assert [message["role"] for message in sent[1].messages] == ["system", "user", "assistant", "user"]
    assert "reasoning_effort" not in sent[0].body


def test_a_cycle_of_handoffs_ends(mesh):
    sent = mesh.script(lambda request: calls(call(request.body["tools"][0]["function"]["name"])))
    assert failure(mesh.start("circling")).code == "too_many_calls"
    assert [request.messages[0]["content"] for request in sent] == ["ping", "pong"] * 2


def test_no_trace_is_made_unless_the_user_has_chosen_where_it_goes(mesh, monkeypatch):
    class Collector(agents.TracingProcessor):
        on_trace_start = on_trace_end = on_span_start = shutdown = force_flush = lambda *_: None

        def on_span_end(self, span):
            acted.append(span.span_data.type)

    monkeypatch.delenv("OPENAI_API_KEY", raising=False)  # The default exporter sends nothing without a key.
    mesh.script(lambda _: "Hi.")
    agents.set_tracing_disabled(False)  # The SDK keeps the value that an earlier test gave its variable.
    before = list(agents.get_trace_processors())
    try:
        agents.add_trace_processor(Collector())
        assert (output(start(mesh, Agent("clerk"))), acted) == ("Hi.", [])
        agents.set_trace_processors([Collector()])
        output(start(mesh, Agent("clerk")))
        assert {"agent", "generation"} <= set(acted)
    finally:
        agents.set_trace_processors(before)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": [agents.WebSearchTool()]}, "WebSearchTool"),
        ({"prompt": {"id": "stored"}}, "`prompt`"),
        ({"model_settings": ModelSettings(truncation="auto")}, "`truncation`"),
    ],
)
def test_check_names_what_a_handoff_target_cannot_do(fields, named):
    with pytest.raises(InvalidMesh, match=f"agent second.*{named}"):
        adapter_for(Agent("first", handoffs=[Agent("second", **fields)]))


def test_what_check_cannot_see_is_refused_before_its_call(mesh):
    sent = mesh.script(calling(call("transfer_to_second")))
    hidden = handoff(Agent("second", tools=[agents.WebSearchTool()]))
    assert "WebSearchTool" in failure(start(mesh, Agent("first", handoffs=[hidden]))).message
    assert "previous_response_id" in failure(start(mesh, Agent("first"), previous_response_id="resp_1")).message
    assert "`session`" in failure(start(mesh, Agent("first"), session=agents.SQLiteSession("one"))).message
    assert len(sent) == 1


def test_an_mcp_server_is_connected_journalled_started_again_and_stopped(tmp_path):
    process = {"command": sys.executable, "args": [mcp_server.__file__]}
    server = MCPServerStdio(process, require_approval={"add": "always"}, client_session_timeout_seconds=60)
    agent = Agent("clerk", mcp_servers=[server])
    turns = [calls(call("pid")), calls(call("die")), calls(call("add", {"a": 1, "b": 2})), calls(call("pid")), "Done."]
    with sdk_mesh(tmp_path) as mesh:
        sent = mesh.script(by_turn(*turns))
        run = start(mesh, agent)
        assert approve(mesh, run).tool == "add"
        assert (output(run), len(sent)) == ("Done.", 5)
    first, _, total, second = told(sent[-1])
    assert total == "3"
    assert int(first) != int(second)
    assert not psutil.pid_exists(int(second))
