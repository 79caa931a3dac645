"""This module is the one path for a tool call: permission, validation, approval, limits, the journal and guards.

These rules hold whatever a model asks for. A tool starts only after its journal entry has been stored under the
attempt's lease. A write that was cut off is not tried again unless a person says so.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from rolemesh_agents.calls import spans
from rolemesh_agents.calls.admission import Admission
from rolemesh_agents.calls.call_quota import CallQuota
from rolemesh_agents.calls.journal import Journal, caused_by
from rolemesh_agents.calls.measurements import Measurement
from rolemesh_agents.calls.tool_schema import ToolSchema
from rolemesh_agents.calls.tracker import CallTracker, Suspend
from rolemesh_agents.functions.context import BaseContext, ContextFactory
from rolemesh_agents.functions.errors import to_attempt_error
from rolemesh_agents.tools.changes import with_secrets
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.conversion.declared_type import ANY_JSON, DeclaredType
from rolemesh_protocol.dispatch.limit_needs import LimitNeeds, run_scope
from rolemesh_protocol.duration import format_duration
from rolemesh_protocol.errors import CallFailed, Code, ExpressionError, InvalidInput, RetryableError, TooLarge
from rolemesh_protocol.expressions import Template
from rolemesh_protocol.mesh.model import Tool
from rolemesh_protocol.messages.result import AttemptError
from rolemesh_protocol.messages.waits import Question, Settlement
from rolemesh_protocol.runs.calls import JournalEntry, Receipt, Reservation
from rolemesh_protocol.secrets import Scrubber
from rolemesh_protocol.wording import listing


class OutcomeUnknown(Exception):
    """The call was cut off, so nobody knows whether the tool acted."""


class InvalidResult(Exception):
    """The tool finished, but what it returned cannot be used."""


class FrameworkError(Exception):
    """An agent's tool raised an exception that has a meaning to its framework, such as a request to try again.

    An adapter raises this in its place, with the JSON that it needs to rebuild it. A replayed call raises it again.
    Guards screen `details` if that is a text for the model. Otherwise they screen the message.
    """

    is_rewritten = False
    """Whether a guard has changed the message. The model must then get no text from `details`."""

    def __init__(self, message: str, details: Any = None, entries: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        self.details = details
        self.entries = entries
        """The journal entry that recorded this error, as in CallFailed."""


class ToolFailed(CallFailed):
    """A tool gave no result. A model is told so, unless the tool asked for the attempt to be retried."""

    wants_retry = False


BoundCall = Callable[[BaseContext], Awaitable[Any]]
"""A bound call runs a tool on validated arguments, and returns JSON."""


class ToolImplementation(Protocol):
    """This is the interface of one kind of tool, such as a Python function or a tool on an MCP server."""

    async def schema(self) -> ToolSchema: ...

    async def bind(self, arguments: dict[str, Any]) -> tuple[dict[str, Any], BoundCall]:
        """Validate the arguments. Return them as they will be used, with the call. Raises InvalidInput."""


class LoadedTool(NamedTuple):
    """This is one tool of mesh.yaml or of an agent, with its implementation and its compiled expressions."""

    name: str
    spec: Tool
    implementation: ToolImplementation
    needs: LimitNeeds
    approval_condition: Template


class _Call(NamedTuple):
    """This is a tool call whose arguments have been validated."""

    arguments: dict[str, Any]
    run: BoundCall
    proposed: dict[str, Any] | None = None
    """The caller's own arguments, if an approver changed them."""


def checked_result(declared: DeclaredType, returned: Any) -> Any:
    try:
        return declared.plain(returned)
    except InvalidInput as error:
        raise InvalidResult(f"it ran, but its result is not valid: {error}") from None


def describe_refusal(settlement: Settlement, what: str) -> str:
    """Say why a request for approval was not granted."""
    if settlement.verdict == "expired":
        return f"nobody approved {what} in time"
    return f"a person rejected {what}: {settlement.note}" if settlement.note else f"a person rejected {what}"


@dataclass
class ToolGateway:
    """The gateway makes one attempt's tool calls."""

    tools: Mapping[str, LoadedTool]
    role_name: str
    context_for: ContextFactory
    journal: Journal
    tracker: CallTracker
    admission: Admission
    quota: CallQuota
    screen: Callable[[Any], Awaitable[Any]]
    """This runs the role's `tool_results` guards. It returns the value that may go on, or raises ToolFailed."""
    scrub: Scrubber
    received: list[tuple[str, Any]]
    """Each result is appended here with its tool's name, as a source for evidence."""

    async def schema(self, name: str) -> ToolSchema:
        return await self.tools[name].implementation.schema()

    async def call(
        self,
        name: str,
        arguments: Any,
        *,
        own: LoadedTool | None = None,
        call_id: str = "",
        on_end: Callable[[JournalEntry], None] | None = None,
        by_code: bool = False,
    ) -> Any:
        """Return the tool's result as JSON, in a copy that the caller may change.

        An agent passes its `own` tool. Its call is known by `call_id` if there is one, because the tool may depend on
        more than its arguments, such as on the agent's dependencies.
        `on_end` gets the finished entry, also if it is replayed.
        """
        tool = own or self.tools.get(name)
        arguments = ANY_JSON.plain(arguments)
        await self.quota.take(by_code=by_code)
        key = self.journal.next_key("agent tool" if own else "tool", name, call_id or arguments)
        entry = self.journal.find(key)  # A recorded call is replayed even if its tool has since left the role.
        if entry is None or not entry.done:
            if tool is None:
                raise self._no_such_tool(name, entry)
            entry = await self._complete(tool, key, arguments, entry)
        if on_end:
            on_end(entry)
        if entry.error and isinstance(entry.result, dict):
            raise FrameworkError(**ANY_JSON.plain(entry.result), entries=(entry.number,))
        if error := entry.error:
            failure = ToolFailed(error.code, error.message, retryable=error.retryable, after=error.after)
            failure.wants_retry = entry.result is True
            failure.traceback = error.traceback
            raise caused_by(failure, entry)
        result = await self.screen(entry.result)
        self.received.append((name, result))
        return ANY_JSON.plain(result)

    def _no_such_tool(self, name: str, cut_off: JournalEntry | None) -> CallFailed:
        if cut_off:
            message = f"a call to {name} was cut off, and the role no longer has that tool"
            return caused_by(CallFailed(Code.OUTCOME_UNKNOWN, message), cut_off)
        return ToolFailed(Code.NOT_PERMITTED, f"this role has no tool {name!r:.80}. It has: {listing(self.tools)}")

    async def _complete(self, tool: LoadedTool, key: str, given: Any, entry: JournalEntry | None) -> JournalEntry:
        """Return a finished entry for a call that is new, or that was cut off."""
        try:
            if not isinstance(given, dict):
                raise InvalidInput("they must be one JSON object")
            call = _Call(*await tool.implementation.bind(given))
            if entry and entry.proposed is not None:
                call = await _changed(tool, call, given, entry.request)
        except InvalidInput as error:
            if entry and entry.acts and await self._settled_by_person(entry):
                return entry  # The call was cut off under the tool's earlier signature, and may have acted.
            message = self.scrub(f"the arguments for {tool.name} are not valid: {error}")
            invalid = AttemptError(code=Code.INVALID_INPUT, message=message)
            self.tracker.measurements.append(Measurement("tool_call", tool.name, outcome="invalid_arguments"))
            return self.journal.add(key, "tool", tool.name, given, done=True, error=invalid)
        if entry is None:  # A revision must not repeat a write that an earlier draft made.
            earlier = self.journal.of_earlier_revisions("tool", tool.name, call.arguments)
            entry = next((each for each in earlier if each.may_have_written and each.done), None)
        if entry is None:
            call = await self._approved(tool, key, call, given)
        while entry is None or not entry.done:
            if entry and tool.spec.effect == "write" and await self._settled_by_person(entry):
                break
            entry = await self.tracker.run(lambda: self._run(tool, key, call), acts=tool.spec.effect != "read")
        return entry

    async def _approved(self, tool: LoadedTool, key: str, call: _Call, given: dict[str, Any]) -> _Call:
        """Return the call that may run, with any change by its approver.

        The orchestrator checks a change against the tool's schema. If the tool's own code then refuses it, the person
        is asked again. A request that was made holds even if a deployment has since removed the rule.
        """
        key = f"{key}:{jsonvalue.fingerprint(call.arguments)}"
        if not (self.journal.has(key) or _needs_approval(tool, call.arguments)):
            return call
        schema = (await tool.implementation.schema()).parameters
        problem = ""
        while True:
            question = Question(
                kind="tool",
                question=f"{problem}May {self.role_name} call {tool.name} with these arguments?",
                tool=tool.name,
                arguments=call.arguments,
                arguments_schema=schema or None,
                expires_in=tool.spec.approval_rule.expires,
            )
            changed, asked = await self._require_approval(tool, key, question)
            try:
                return call if changed is None else await _changed(tool, call, given, changed)
            except InvalidInput as error:
                problem = self.scrub(f"The tool refused the changed arguments, and did not run: {error}\n")
                key = f"refused:{asked.number}"

    async def _require_approval(self, tool: LoadedTool, key: str, question: Question) -> tuple[Any, JournalEntry]:
        """Return the changed arguments, or None if the call was approved as it is, with the question's entry."""
        settlement, asked = await self.tracker.wait(key, question)
        if settlement.error:
            raise caused_by(CallFailed(settlement.error.code, settlement.error.message), asked)
        if settlement.verdict != "approved":
            code = Code.EXPIRED if settlement.verdict == "expired" else Code.REJECTED
            message = describe_refusal(settlement, f"the call to {tool.name}")
            raise caused_by(ToolFailed(code, f"{message}. The tool did not run"), asked)
        return settlement.arguments, asked

    async def _settled_by_person(self, entry: JournalEntry) -> bool:
        """Ask a person about a call that was cut off. Return False if it is to be made again."""
        text = (
            f"A call to {entry.name} was cut off, and may or may not have acted. Find out, then approve to call it "
            "again, answer with its result if it did act, or reject to fail the task."
        )
        question = Question(kind="outcome_unknown", question=text, tool=entry.name, arguments=entry.request)
        settlement, asked = await self.tracker.wait(f"unknown:{entry.number}", question)
        if settlement.verdict == "answered":
            entry.done = True
            entry.result = settlement.output
            self.journal.mark_changed(entry)
        elif settlement.verdict != "approved":
            message = f"a call to {entry.name} was cut off, and {describe_refusal(settlement, 'calling it again')}"
            raise caused_by(CallFailed(Code.OUTCOME_UNKNOWN, message), asked)
        return entry.done

    async def _run(self, tool: LoadedTool, key: str, call: _Call) -> JournalEntry:
        arguments, run, proposed = call
        reservation = None
        if tool.needs:
            request = self.admission.request
            scope = run_scope(request.tenant, request.thread, request.metadata) | {"args": arguments}
            reservation = self.admission.new_reservation(tool.needs.of(scope))
            await self.admission.admit(reservation)
        entry = self.journal.add(key, "tool", tool.name, arguments, acts=tool.spec.effect != "read", proposed=proposed)
        await self.journal.save()
        ctx, began = self.context_for(key), time.monotonic()
        with _traced(entry):
            running = asyncio.create_task(self._result_or_exception(key, run, ctx))
            try:
                await asyncio.wait([running], timeout=tool.spec.timeout)
            finally:
                if timed_out := not running.done():
                    ctx.cancelled = True
                    running.cancel()
                    self.tracker.stragglers.add(asyncio.create_task(self._release_when_stopped(running, reservation)))
            entry.seconds = round(time.monotonic() - began, 4)
            if self.tracker.cut_off:  # A call that the tool made has stopped the attempt. The entry stays unfinished.
                await self._save_and_release(None if timed_out else reservation)
                raise Suspend(None)
            if timed_out:
                timeout = format_duration(tool.spec.timeout)
                self._record_failure(tool, entry, OutcomeUnknown(f"it ran past its timeout of {timeout}"))
            elif isinstance(running.result(), BaseException):
                self._record_failure(tool, entry, running.result())
            else:
                entry.done = True
                entry.result = running.result()
        outcome = "failed" if entry.error else "succeeded"
        if timed_out or not entry.done:
            outcome = "cut_off"
        self.tracker.measurements.append(Measurement("tool_call", tool.name, entry.seconds, outcome))
        self.journal.mark_changed(entry)
        await self._save_and_release(None if timed_out else reservation)
        return entry

    async def _result_or_exception(self, key: str, run: BoundCall, ctx: BaseContext) -> Any:
        self.journal.enter_tool(key)
        try:
            return self.scrub.data(await run(ctx))
        except BaseException as error:  # noqa: BLE001 - sys.exit() in a tool must not stop the loop
            return error

    def _record_failure(self, tool: LoadedTool, entry: JournalEntry, raised: BaseException) -> None:
        """Fill in the entry of a failed call.

        Its `result` becomes True if the attempt is to be retried, and holds the fields of a FrameworkError.
        """
        if isinstance(raised, FrameworkError):
            entry.result = self.scrub.data({"message": str(raised), "details": raised.details})
            entry.error = AttemptError(code=Code.TOOL_ERROR, message=f"tool {tool.name}: {entry.result['message']}")
            entry.done = True
            return
        if isinstance(raised, OutcomeUnknown) and tool.spec.effect == "write":
            return  # The entry stays unfinished, so a person is asked.
        if isinstance(raised, OutcomeUnknown):
            error = AttemptError(code=Code.TOOL_ERROR, message=self.scrub(str(raised)), retryable=True)
            # A model would call an idempotent tool again under a new key. A retry of the attempt keeps the key.
            wants_retry = entry.acts
        elif isinstance(raised, InvalidResult):
            error = AttemptError(code=Code.TOOL_ERROR, message=self.scrub(str(raised)))
            entry.returned = True
            wants_retry = False
        else:
            error = to_attempt_error(raised, self.scrub)
            wants_retry = isinstance(raised, RetryableError)
        # A write that raised may have acted first, so only the tool itself can say that trying again is safe.
        retryable = wants_retry or (error.retryable and tool.spec.effect != "write")
        changes = {"code": Code.TOOL_ERROR, "message": f"tool {tool.name}: {error.message}", "retryable": retryable}
        entry.error = AttemptError.model_validate(dict(error) | changes)
        entry.result = True if wants_retry else None
        entry.done = True

    async def _save_and_release(self, reservation: Reservation | None) -> None:
        if reservation:
            await self.admission.settle(reservation, Receipt(reservation.id))
        else:
            await self.journal.save()

    async def _release_when_stopped(self, running: asyncio.Task[Any], reservation: Reservation | None) -> None:
        """A tool that has timed out holds its limits until it has really stopped."""
        await asyncio.wait([running])
        await asyncio.gather(self._save_and_release(reservation), return_exceptions=True)


async def _changed(tool: LoadedTool, call: _Call, given: dict[str, Any], changed: dict[str, Any]) -> _Call:
    """The call with an approver's arguments, which pass the same checks as the caller's. Raises InvalidInput."""
    arguments, run = await tool.implementation.bind(with_secrets(changed, call.arguments, given))
    return _Call(arguments, run, proposed=call.arguments)


def _needs_approval(tool: LoadedTool, arguments: dict[str, Any]) -> bool:
    try:
        return tool.approval_condition.test({"args": arguments})
    except (ExpressionError, TooLarge):
        return True  # A rule that cannot be applied must not let the call through.


@contextmanager
def _traced(entry: JournalEntry) -> Iterator[None]:
    """Put a trace span around a block that fills in the entry."""
    if spans.tracer is None:
        yield
        return
    attributes = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": entry.name,
        "gen_ai.tool.type": "function",
    }
    with spans.activated(spans.tracer.start(f"execute_tool {entry.name}", attributes)) as span:
        span.content("gen_ai.tool.call.arguments", entry.request)
        yield
        if entry.error:
            span.fail(entry.error.code, entry.error.message)
        elif entry.done:
            span.content("gen_ai.tool.call.result", entry.result)
        else:
            span.fail("cut_off")
