"""This module runs a role whose work is done by a remote agent, over A2A."""

import os
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Any

from rolemesh_agents.calls.journal import caused_by
from rolemesh_agents.conversation.answers import parse_answer
from rolemesh_agents.conversation.prompts import schema_text
from rolemesh_agents.functions.context import envelope_of
from rolemesh_agents.models import delimit
from rolemesh_agents.remote.cancellation import RunWatchers
from rolemesh_agents.remote.connection import RemoteAgent
from rolemesh_agents.remote.exchange import SEND_TOOL, Exchange, RemoteState
from rolemesh_agents.roles.attempt import AttemptCalls
from rolemesh_agents.roles.briefing import background, review_message
from rolemesh_agents.roles.context import Context
from rolemesh_agents.roles.handler import RoleFunction, RoleImplementation, contract_of
from rolemesh_agents.roles.model_backed import declared_type, result_with_notes
from rolemesh_agents.tools.catalog import ToolCatalog
from rolemesh_protocol import ids
from rolemesh_protocol.bounds import MAX_USER_QUESTION_CHARS
from rolemesh_protocol.conversion.declared_type import ANY_JSON, DeclaredType
from rolemesh_protocol.errors import CallFailed, Code, InvalidInput
from rolemesh_protocol.jsonvalue import as_text
from rolemesh_protocol.mesh.model import Role, Tool
from rolemesh_protocol.messages.result import Result
from rolemesh_protocol.wording import shorten

_FAILURES = {
    "failed": (Code.TOOL_ERROR, "failed"),
    "canceled": (Code.TOOL_ERROR, "was cancelled"),
    "lost": (Code.TOOL_ERROR, "is no longer known to its agent"),
    "rejected": (Code.REFUSED, "was rejected"),
    "auth_required": (Code.NOT_PERMITTED, "needs authorization. Give that to the agent, and resume the run"),
}


class A2ARole(RoleImplementation):
    """An A2A role does each task as one task of its remote agent."""

    is_async = True
    needs_context = True
    output = ANY_JSON
    """The reply has already been checked against its type."""

    def __init__(self, role: Role, folder: Path, tools: ToolCatalog) -> None:
        self._role = role
        self._tools = tools
        self.input = declared_type(role.input, "input", folder) or ANY_JSON
        is_text = role.output == {"type": "string"}
        self._output = DeclaredType.of(str, "output") if is_text else declared_type(role.output, "output", folder)
        self.declared_output = self._output or ANY_JSON
        self.contract = contract_of([role.a2a, role.guards.model_dump()], self.input, self.declared_output)

    def warnings(self) -> list[str]:
        variable = self._role.api_key_env
        return [f"its key's variable {variable} is not set"] if variable and not os.environ.get(variable) else []

    def result_of(self, output: Any) -> Result[Any]:
        return result_with_notes(output)

    async def build(self, resources: AsyncExitStack) -> RoleFunction:
        agent = RemoteAgent(self._role.a2a or "", self._role.api_key_env)
        resources.push_async_callback(agent.close)
        watchers = RunWatchers(agent)
        resources.callback(watchers.close)
        return partial(self._run, agent, watchers)

    async def _run(self, agent: RemoteAgent, watchers: RunWatchers, value: Any, ctx: Context) -> Result[Any]:
        calls, request = ctx.calls, envelope_of(ctx)
        timeout = request.timeout or self._role.timeout
        spec = Tool.model_construct(effect=self._role.effect, approval="none", timeout=timeout)
        as_tool = partial(self._tools.of_agent, SEND_TOOL, spec)
        traceparent = ids.inner_span(request.traceparent, request.msg_id)
        exchange = Exchange(
            agent,
            watchers,
            calls.journal,
            calls.tracker,
            calls.tools,
            calls.files,
            as_tool,
            calls.has_run_ended,
            traceparent,
        )
        calls.journal.failure_for_bad_output = partial(self._start_over, exchange, Code.INVALID_OUTPUT, "")
        try:
            return self.result_of(await self._drafts(exchange, calls, ANY_JSON.plain(value)))
        finally:
            exchange.stop(for_good=ctx.stops_for_good)

    async def _drafts(self, exchange: Exchange, calls: AttemptCalls, value: Any) -> Any:
        """A reviewer's findings start a new remote task, in the context of the one before."""
        briefing = calls.team.briefing
        expected = DeclaredType.of(briefing.expects, "output") if briefing.expects and not self._output else None
        pinned = "\n".join(map(as_text, briefing.pinned))
        context = await background(calls)
        form = schema_text(expected.schema) if expected else ""
        notes = "\n\n".join(filter(None, (pinned, context and delimit.RULE, context, form)))
        reached = await self._completed(exchange, calls, value, notes, None)
        output = self._checked(exchange, reached, self._output or expected)
        number = 1
        while findings := review_message(calls.journal, calls.team, number, output):
            # The agent need not remember its context, so it gets the input and its draft again.
            revising = "\n\n".join(filter(None, (notes, delimit.as_data("your answer", output), findings)))
            reached = await self._completed(exchange, calls, value, revising, reached)
            output = self._checked(exchange, reached, self._output or expected)
            number += 1
        calls.team.write_output_fields(output)
        return output

    async def _completed(
        self, exchange: Exchange, calls: AttemptCalls, value: Any, notes: str, after: RemoteState | None
    ) -> RemoteState:
        reached = await exchange.ask(value, notes, after)
        while reached.state != "completed":
            if reached.state == "input_required":
                reached = await exchange.ask(await self._answer(exchange, calls, reached), "", reached)
            elif reached.state == "canceled" and await self._may_start_again(exchange, calls, reached):
                reached = await exchange.ask(value, notes, after)
            else:
                code, what = _FAILURES[reached.state]
                message = f"the remote task {reached.task_id:.200} {what}" + (reached.text and f": {reached.text}")
                if reached.state == "auth_required":  # The task still waits, so a resume only reads it again.
                    raise caused_by(CallFailed(code, message), exchange.entries[-1])
                raise self._start_over(exchange, code, message)
        return reached

    async def _answer(self, exchange: Exchange, calls: AttemptCalls, asking: RemoteState) -> Any:
        text = asking.text.strip() or "The remote agent needs more input."
        question = shorten(f"{text}\n\n({asking.refusal})" if asking.refusal else text, MAX_USER_QUESTION_CHARS - 10)
        try:
            return await calls.ask_user(question)
        except CallFailed as failure:
            exchange.stop(for_good=True)
            failure.entries += tuple(entry.number for entry in exchange.entries)
            raise

    async def _may_start_again(self, exchange: Exchange, calls: AttemptCalls, cancelled: RemoteState) -> bool:
        """If a later attempt or an answer finds the task cancelled, it was stopped with a run that is now resumed."""
        *_, sent, seen = exchange.entries
        if seen.attempt == sent.attempt and not sent.request["task_id"]:
            return False
        question = f"The remote task {cancelled.task_id:.200} was cancelled, and may have acted. Start a new one?"
        return self._role.effect == "read" or bool(await calls.waits.ask_person(question, None, bool, None))

    def _checked(self, exchange: Exchange, reached: RemoteState, wanted: DeclaredType | None) -> Any:
        """An agent that answers in text may have written the JSON that is wanted."""
        if wanted is None:
            return reached.output
        try:
            if isinstance(reached.output, str) and wanted.schema.get("type") != "string":
                return wanted.plain(parse_answer(reached.output, wanted, ()))
            return wanted.plain(wanted.load(reached.output))
        except InvalidInput as error:
            message = f"the remote agent's output is not valid: {error}"
            raise self._start_over(exchange, Code.INVALID_OUTPUT, message) from None

    def _start_over(self, exchange: Exchange, code: Code, message: str) -> CallFailed:
        """Only a new remote task can do better. If the agent may write, that takes a person's resume or redrive."""
        is_retryable = self._role.effect == "read" and code != Code.REFUSED
        return caused_by(CallFailed(code, message, retryable=is_retryable), *exchange.entries)
