"""The rules for calling a tool. They hold whatever a model asks for.

Only a role's listed tools run, on validated arguments, and after approval where that is needed. None starts without
a fenced journal write, and a write that was cut off is not tried again without a person.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from rolemesh_agents.calls import spans
from rolemesh_agents.calls.admission import Admission
from rolemesh_agents.calls.measurements import Measurement
from rolemesh_agents.calls.tracker import CallTracker, blaming
from rolemesh_agents.models.chat import ToolSchema
from rolemesh_agents.roles import outcome
from rolemesh_agents.roles.context import Context
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.conversion.declared_type import DeclaredType
from rolemesh_protocol.dispatch.limit_needs import LimitNeeds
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
    """Nobody knows whether the tool acted."""


class InvalidResult(Exception):
    """The tool finished, but what it returned cannot be used."""


class ToolFailed(CallFailed):
    """A tool gave no result. A model is told so, unless the tool asked for the attempt to be retried."""

    wants_retry = False


BoundCall = Callable[[Context], Awaitable[Any]]


class ToolImplementation(Protocol):
    async def schema(self) -> ToolSchema: ...

    async def bind(self, arguments: dict[str, Any]) -> tuple[dict[str, Any], BoundCall]:
        """The arguments as they will be used, and the call, which gives JSON. Raises InvalidInput."""


@dataclass(frozen=True)
class _Tool:
    name: str
    spec: Tool
    implementation: ToolImplementation
    needs: LimitNeeds
    gated: Template


def checked_result(shape: DeclaredType, returned: Any) -> Any:
    try:
        return shape.plain(returned)
    except InvalidInput as error:
        raise InvalidResult(f"it ran, but its result is not valid: {error}") from None


def refusal(settlement: Settlement, what: str) -> tuple[Code, str]:
    if settlement.verdict == "expired":
        return Code.EXPIRED, f"nobody approved {what} in time"
    return Code.REJECTED, f"a person rejected {what}{f': {settlement.note}' if settlement.note else ''}"


class ToolGateway:
    def __init__(
        self, tools: Mapping[str, tuple[Tool, ToolImplementation]], most: int, admission: Admission, scrub: Scrubber
    ) -> None:
        self._tools = {
            name: _Tool(name, spec, implementation, LimitNeeds(spec), Template(spec.approval_rule.when))
            for name, (spec, implementation) in tools.items()
        }
        self.names = list(tools)
        self.most, self._admission, self._scrub = most, admission, scrub

    async def schema(self, name: str) -> ToolSchema:
        return await self._tools[name].implementation.schema()

    def count(self, session: CallTracker) -> None:
        session.count("tool calls", self.most, "max_tool_calls")

    async def call(self, session: CallTracker, name: str, arguments: Any) -> Any:
        """The tool's result, as JSON."""
        self.count(session)
        if session.fatal:
            await session.block()
        key = session.journal.key("tool", name, arguments)
        entry = session.journal.find(key)  # A recorded call is replayed even if its tool has since left the role.
        if entry and not entry.done and name not in self._tools:
            message = f"a call to {name} was cut off, and the role no longer has that tool"
            raise blaming(CallFailed(Code.OUTCOME_UNKNOWN, message), entry)
        if entry is None and name not in self._tools:
            raise ToolFailed(Code.NOT_PERMITTED, f"this role has no tool {name!r:.80}. It has: {listing(self.names)}")
        if entry is None or not entry.done:
            entry = await self._complete(session, self._tools[name], key, arguments, entry)
        if error := entry.error:
            failure = ToolFailed(error.code, error.message, retryable=error.retryable, after=error.after)
            failure.wants_retry, failure.traceback = entry.result is True, error.traceback
            raise blaming(failure, entry)
        return entry.result

    async def _complete(
        self, session: CallTracker, tool: _Tool, key: str, given: Any, entry: JournalEntry | None
    ) -> JournalEntry:
        try:
            if not isinstance(given, dict):
                raise InvalidInput("they must be one JSON object")
            arguments, run = await tool.implementation.bind(given)
        except InvalidInput as error:
            if entry and entry.acts and await self._settled_by_person(session, entry):
                return entry  # It was cut off under the tool's earlier signature, and may have acted.
            message = self._scrub(f"the arguments for {tool.name} are not valid: {error}")
            invalid = AttemptError(code=Code.INVALID_INPUT, message=message)
            session.readings.append(Measurement("tool_call", tool.name, outcome="invalid_arguments"))
            return session.journal.add(key, "tool", tool.name, given, done=True, error=invalid)
        entry = entry or session.journal.written_for_earlier_draft(tool.name, arguments)
        if entry is None and _needs_approval(tool, arguments):
            await self._approve(session, tool, key, arguments)
        while entry is None or not entry.done:
            if entry and tool.spec.effect == "write" and await self._settled_by_person(session, entry):
                break
            entry = await session.fly(
                lambda: self._run(session, tool, key, arguments, run), acts=tool.spec.effect != "read"
            )
        return entry

    async def _approve(self, session: CallTracker, tool: _Tool, key: str, arguments: dict[str, Any]) -> None:
        question = Question(
            kind="tool",
            question=f"May {session.request.receiver} call {tool.name} with these arguments?",
            tool=tool.name,
            arguments=arguments,
            expires_in=tool.spec.approval_rule.expires,
        )
        settlement, asked = await session.wait(f"{key}:{jsonvalue.fingerprint(arguments)}", question)
        if settlement.error:
            raise blaming(CallFailed(settlement.error.code, settlement.error.message), asked)
        if settlement.verdict != "approved":
            code, message = refusal(settlement, f"the call to {tool.name}")
            raise blaming(ToolFailed(code, f"{message}. The tool did not run"), asked)

    async def _settled_by_person(self, session: CallTracker, entry: JournalEntry) -> bool:
        """False if the call is to be made again."""
        text = (
            f"A call to {entry.name} was cut off, and may or may not have acted. Find out, then approve to call it "
            "again, answer with its result if it did act, or reject to fail the task."
        )
        question = Question(kind="outcome_unknown", question=text, tool=entry.name, arguments=entry.request)
        settlement, asked = await session.wait(f"unknown:{entry.number}", question)
        if settlement.verdict == "answered":
            entry.done, entry.result = True, settlement.output
            session.journal.changed(entry)
        elif settlement.verdict != "approved":
            message = f"a call to {entry.name} was cut off, and {refusal(settlement, 'calling it again')[1]}"
            raise blaming(CallFailed(Code.OUTCOME_UNKNOWN, message), asked)
        return entry.done

    async def _run(
        self, session: CallTracker, tool: _Tool, key: str, arguments: dict[str, Any], run: BoundCall
    ) -> JournalEntry:
        reservation = None
        if tool.needs:
            needs = self._admission.with_limits(tool.needs.of({"args": arguments}))
            reservation = Reservation(session.new_id(), needs, session.request.ready_at or time.time())
            await self._admission.admit(session, reservation)
        entry = session.journal.add(key, "tool", tool.name, arguments, acts=tool.spec.effect != "read")
        await session.save()
        ctx, began = Context.for_tool(session.request, key, session.journal.reads), time.monotonic()
        with spans.tool(entry):
            running = session.loop.create_task(self._outcome(tool, run, ctx))
            try:
                await asyncio.wait([running], timeout=tool.spec.timeout)
            finally:
                if late := not running.done():
                    ctx.cancelled = True
                    running.cancel()
                    session.stragglers.add(session.loop.create_task(self._outwait(session, running, reservation)))
            entry.seconds = round(time.monotonic() - began, 4)
            result = (
                OutcomeUnknown(f"it ran past its timeout of {format_duration(tool.spec.timeout)}")
                if late
                else running.result()
            )
            if isinstance(result, OutcomeUnknown) and tool.spec.effect != "write":
                # A model would call an idempotent tool again under a new key. A retry of the attempt keeps the key.
                error = AttemptError(code=Code.TOOL_ERROR, message=f"tool {tool.name}: {result}", retryable=True)
                result = error, entry.acts or None
            if isinstance(result, InvalidResult):
                entry.returned = True
                result = AttemptError(code=Code.TOOL_ERROR, message=self._scrub(f"tool {tool.name}: {result}")), None
            if not isinstance(result, OutcomeUnknown):
                entry.done, (entry.error, entry.result) = True, result
        ending = "cut_off" if late or not entry.done else "failed" if entry.error else "succeeded"
        session.readings.append(Measurement("tool_call", tool.name, entry.seconds, ending))
        session.journal.changed(entry)
        await self._release(session, None if late else reservation)
        return entry

    async def _outcome(
        self, tool: _Tool, run: BoundCall, ctx: Context
    ) -> tuple[AttemptError | None, Any] | OutcomeUnknown | InvalidResult:
        """An error comes with whether the tool asked for a retry."""
        try:
            return None, self._scrub.data(await run(ctx))
        except OutcomeUnknown as cut_off:
            return OutcomeUnknown(self._scrub(str(cut_off)))
        except InvalidResult as invalid:
            return invalid
        except BaseException as raised:  # noqa: BLE001 - the user's code
            error, asked = outcome.raised(raised, self._scrub), isinstance(raised, RetryableError)
            # A write that raised may have acted first. Only it can say that trying again is safe.
            retryable = asked or (error.retryable and tool.spec.effect != "write")
            changes = {"code": Code.TOOL_ERROR, "message": f"tool {tool.name}: {error.message}", "retryable": retryable}
            return AttemptError.model_validate(dict(error) | changes), asked or None

    async def _release(self, session: CallTracker, reservation: Reservation | None) -> None:
        await session.save(Receipt(reservation.id) if reservation else None)
        if reservation:
            self._admission.released(reservation)

    async def _outwait(self, session: CallTracker, running: asyncio.Task[Any], reservation: Reservation | None) -> None:
        """Its limits are held until it has really stopped."""
        await asyncio.wait([running])
        await asyncio.gather(self._release(session, reservation), return_exceptions=True)


def _needs_approval(tool: _Tool, arguments: dict[str, Any]) -> bool:
    try:
        return tool.gated.test({"args": arguments})
    except (ExpressionError, TooLarge):
        return True  # A rule that cannot be applied must not let the call through.
