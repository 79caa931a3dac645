"""This module holds all that an adapter may do in one attempt: ask a model, call a tool, or refuse a feature.

Frameworks catch exceptions, to retry or to tell the model. So a failure of the mesh is never raised into one. It ends
the attempt through the tracker, as a suspension does: the call blocks, and later raises CancelledError.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import Context
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeVar

from rolemesh_agents.calls.journal import ENCLOSING_TOOL
from rolemesh_agents.functions.context import BaseContext
from rolemesh_agents.functions.errors import to_attempt_error
from rolemesh_agents.integrations.dependencies import Dependencies
from rolemesh_agents.integrations.streams import AnswerStream
from rolemesh_agents.integrations.tool_names import unknown_tool
from rolemesh_agents.integrations.tools import UNLISTED, Changeable, OwnTool, ToolError
from rolemesh_agents.integrations.turns import AgentTurns
from rolemesh_agents.models.chat import Chat, Reply
from rolemesh_agents.models.text_stream import TextStream
from rolemesh_agents.tools.catalog import ToolCatalog
from rolemesh_agents.tools.changes import change_notice
from rolemesh_agents.tools.gateway import FrameworkError, ToolFailed, ToolGateway
from rolemesh_protocol.errors import CallFailed, Code, InvalidInput
from rolemesh_protocol.jsonvalue import as_text
from rolemesh_protocol.mesh.model import AgentTool, Role, Tool
from rolemesh_protocol.runs.calls import JournalEntry

T = TypeVar("T")


@dataclass
class AgentCalls:
    """This class makes the calls of one attempt's agents. Its async methods may be used from any event loop."""

    role: Role
    _turns: AgentTurns
    _tools: ToolGateway
    _catalog: ToolCatalog
    _open_stream: Callable[[], TextStream | None]
    _stream: AnswerStream | None = None
    adapter_state: dict[type, Any] = field(default_factory=dict)
    """An adapter that serves many attempts keeps its state for this one here, under that state's class."""
    has_http_client: bool = False
    """Whether the handler has used `ctx.openai` or `ctx.http_client`."""
    model_calls: int = 0
    _offered: set[str] = field(default_factory=set)
    """The names of the tools that this attempt's agents have offered to a model."""
    _dependencies: dict[int, Dependencies] = field(default_factory=dict)

    @property
    def inside_tool(self) -> bool:
        """Whether the current code was called by a tool. An agent's text there is not the role's answer."""
        return ENCLOSING_TOOL.get() is not None

    def gave_id(self, call_id: str) -> bool:
        """Whether a tool call's id comes from a reply of the mesh. Any other id may repeat, or differ on replay."""
        return self._turns.gave_id(call_id)

    def is_restricted(self, tool: str) -> bool:
        """Whether `agent_tools` gives this tool limits, or may ask for approval of its calls."""
        settings = self.role.agent_tools.get(tool, UNLISTED)
        return bool(settings.limit_uses or settings.as_tool(self.role.timeout).approval_rule.when)

    def open_stream(self) -> AnswerStream | None:
        """The stream for one run of an agent, if the role streams. Pass it to each of that run's model calls."""
        if not self.role.stream or self.inside_tool:
            return None
        if not (self._stream and self.role.agent):  # An agent role has one answer, which each revision replaces.
            readers = self._open_on_worker_loop()
            self._stream = AnswerStream(readers, self._tools.tracker.loop) if readers else None
        return self._stream

    def _open_on_worker_loop(self) -> TextStream | None:
        """Opening may start the worker's sender of text, which must not run on a sync handler's short-lived loop."""
        loop = self._tools.tracker.loop
        if asyncio.get_running_loop() is loop:
            return self._open_stream()

        async def opened() -> TextStream | None:
            return self._open_stream()

        return asyncio.run_coroutine_threadsafe(opened(), loop).result()

    async def ask(
        self, model: str, chat: Chat, *, stream: TextStream | None = None, accept_unfinished: bool = False
    ) -> Reply:
        """Return the reply to a whole chat, with its usage and with call ids that are the same in every attempt.

        Send earlier replies back with those ids, and their native form is restored. The mesh's instructions, the
        run's pinned constraints and `chat.schema` are added to the system prompt here. A reply that was cut off or
        refused ends the attempt, unless the caller accepts it and passes on its finish reason.
        """
        self.model_calls += 1
        self._offered.update(tool.name for tool in chat.tools)
        return await self._guarded(self._turns.ask(model, chat, stream, accept_unfinished=accept_unfinished))

    async def call_tool(
        self,
        name: str,
        arguments: dict[str, Any],
        run: Callable[[], Awaitable[Any]],
        *,
        call_id: str,
        needs_approval: bool = False,
        unlisted: AgentTool = UNLISTED,
        deps: Any = None,
        changeable: Changeable | None = None,
    ) -> Any:
        """Return what `run` returned, as JSON, in this attempt or an earlier one. It runs on the caller's loop.

        `arguments` are what approval rules, approvers and the journal see, so pass them as the tool will get them.
        `needs_approval` is the verdict of the framework's own rule. `unlisted` applies if `agent_tools` lacks the tool.
        `deps` is the user's object that the framework passes to the tool. A replay repeats the tool's changes to it.
        Without `changeable`, an approver cannot change the arguments.

        Raises the FrameworkError that `run` raised, or ToolError if there is no result for another reason.
        """
        if name not in self.role.agent_tools and unlisted is UNLISTED:
            await self._refuse_if_misspelt(name)
        spec = self.role.agent_tools.get(name, unlisted).as_tool(self.role.timeout)
        if needs_approval:
            spec = spec.model_copy(update={"approval": spec.approval_rule.model_copy(update={"when": True})})
        own = OwnTool(name, run, asyncio.get_running_loop(), self._watch(deps), arguments, changeable)
        return await self._guarded(self._call_tool(name, arguments, spec, own, call_id))

    async def checkpoint(self, name: str, request: Any, compute: Callable[[], Awaitable[Any]]) -> Any:
        """Call `compute` once for all attempts, on the caller's loop, and return its JSON. It must not write."""
        own = OwnTool(name, compute, asyncio.get_running_loop())
        return (await self._guarded(self._tools.tracker.checkpoint(name, request, own.result))).result

    async def keep_open(self, connection: Coroutine[Any, Any, None]) -> None:
        """Run a coroutine that outlives the attempt, on the worker's loop. It is cancelled when the worker stops."""

        async def start() -> None:
            task = asyncio.create_task(connection, context=Context())
            self._catalog.connection_tasks.add(task)
            task.add_done_callback(self._catalog.connection_tasks.discard)

        await self._tools.tracker.on_worker_loop(start())

    async def refuse(self, feature: str) -> NoReturn:
        """End the attempt, because the agent uses a feature that can be neither metered nor replayed."""
        message = f"the agent uses {feature}, which Rolemesh can neither meter nor replay"
        await self.fail(CallFailed(Code.MISCONFIGURED, message))

    async def fail(self, failure: CallFailed) -> NoReturn:
        """End the attempt with this failure, whatever the framework or the handler catches."""
        await self._tools.tracker.on_worker_loop(self._abort(failure))

    def fail_soon(self, failure: CallFailed) -> None:
        """Like `fail`, for code that cannot wait. Any thread may call this."""
        tracker = self._tools.tracker
        # The handler may return before the loop runs again.
        tracker.fatal = tracker.fatal or to_attempt_error(failure, self._tools.scrub)
        tracker.loop.call_soon_threadsafe(tracker.abort, tracker.fatal)

    async def _refuse_if_misspelt(self, tool: str) -> None:
        """While a name with rules matches no tool, any unlisted tool may be the one that was meant."""
        unseen = [name for name in self.role.agent_tools if name not in self._offered and self.is_restricted(name)]
        if unseen and (problem := unknown_tool(unseen, self._offered)):
            advice = f"So {tool} was not run. If the name is that of a tool that appears later, list {tool} too"
            await self.fail(CallFailed(Code.MISCONFIGURED, f"{problem.removesuffix('.')}\n{advice}"))

    def _watch(self, deps: Any) -> Dependencies | None:
        if deps is None or isinstance(deps, str | int | BaseContext):
            return None
        if id(deps) not in self._dependencies:
            self._dependencies.setdefault(id(deps), Dependencies(deps, self._tools.journal, self._tools.scrub))
        return self._dependencies[id(deps)]

    async def _abort(self, failure: CallFailed) -> NoReturn:
        self._tools.journal.void_causes_of(failure)
        self._tools.tracker.abort(to_attempt_error(failure, self._tools.scrub))
        await self._tools.tracker.block()

    async def _guarded(self, call: Coroutine[Any, Any, T]) -> T:
        try:
            return await self._tools.tracker.on_worker_loop(call)
        except ToolError:
            raise
        except CallFailed as failure:
            await self.fail(failure)
        except InvalidInput as error:
            await self.fail(CallFailed(error.code, f"the agent's call is not valid: {error}"))

    async def _call_tool(self, name: str, arguments: dict[str, Any], spec: Tool, own: OwnTool, call_id: str) -> Any:
        tool = self._catalog.of_agent(name, spec, own)

        def on_end(entry: JournalEntry) -> None:
            own.restore(entry)
            if notice := change_notice(entry):
                self._turns.notices[call_id] = notice

        try:
            try:
                known_id = call_id if self.gave_id(call_id) else ""
                return await self._tools.call(name, arguments, own=tool, call_id=known_id, on_end=on_end)
            except FrameworkError as error:
                if isinstance(error.details, str):
                    error.details = await self._screened(error.details)
                elif (passed := await self._screened(str(error))) != str(error):
                    error.args = (passed,)
                    error.is_rewritten = True
                raise
            except ToolFailed as failure:
                if failure.code == Code.TOOL_ERROR and not failure.wants_retry:
                    failure.args = (await self._screened(str(failure)),)
                raise
        except ToolFailed as failure:
            if failure.wants_retry:
                raise
            raise ToolError(failure) from None

    async def _screened(self, error: str) -> str:
        """A tool's error may quote outside text, just as its result may."""
        passed = await self._tools.screen({"error": error})
        return as_text(passed.get("error", passed) if isinstance(passed, dict) else passed)
