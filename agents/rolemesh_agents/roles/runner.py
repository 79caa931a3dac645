"""Run one attempt: guard and check the input, call the handler, check and guard the output."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import replace
from typing import Any

import structlog

from rolemesh_agents.calls import spans
from rolemesh_agents.calls.journal import Journal
from rolemesh_agents.calls.tracker import CallTracker, blaming
from rolemesh_agents.functions.calling import call_function
from rolemesh_agents.functions.loading import RoleFunction, RoleImplementation
from rolemesh_agents.roles import outcome
from rolemesh_agents.roles.attempt import Calls
from rolemesh_agents.roles.context import Context, log_fields
from rolemesh_agents.roles.outcome import Outcome
from rolemesh_agents.roles.overrides import Kit
from rolemesh_agents.roles.team import Team, board_effects
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.conversion.declared_type import ANY_JSON, DeclaredType
from rolemesh_protocol.errors import CallFailed, Code, InvalidInput, TooLarge
from rolemesh_protocol.messages.envelope import Envelope
from rolemesh_protocol.messages.result import Result
from rolemesh_protocol.messages.teamwork import NO_BRIEFING, Briefing
from rolemesh_protocol.runs.calls import AttemptStore


class AttemptRunner:
    def __init__(self, job: RoleImplementation, call: RoleFunction, kit: Kit, threads: Executor) -> None:
        self._job, self._call, self._kit, self._threads = job, call, kit, threads
        self._plain = not (job.needs_context or kit.role.guards.all)
        """Such a role makes no calls, and needs no session."""

    async def run(self, request: Envelope, payload: Any, ctx: Context, ledger: Callable[[], AttemptStore]) -> Outcome:
        """Returns only when the handler has really stopped. Nothing that the handler raises gets out."""
        structlog.contextvars.bind_contextvars(**log_fields(request))
        return outcome.with_reads(await spans.attempt(request, self._run(request, payload, ctx, ledger)), ctx.reads)

    async def _run(self, request: Envelope, payload: Any, ctx: Context, ledger: Callable[[], AttemptStore]) -> Outcome:
        try:
            if self._plain and request.briefing is None and request.briefing_ref is None:
                return await self._handle(request, payload, ctx, None)
            store = ledger()
            told = await store.value(request.briefing_ref) if request.briefing_ref else request.briefing
            briefing = Briefing.model_validate(told) if told else NO_BRIEFING
            entries = () if request.first_offer and not request.round else await store.journal()
            journal = Journal(request, entries, len(briefing.feedback), ctx.reads)
        except BaseException as error:  # noqa: BLE001 - sys.exit() in a handler must not end the worker
            return outcome.failed(outcome.raised(error, self._kit.scrub))
        session = CallTracker(request, payload, store, journal, Team(briefing), self._job.contract.revision)
        return await self._in_session(session, ctx)

    async def _in_session(self, session: CallTracker, ctx: Context) -> Outcome:
        ctx.calls, raised = Calls(session, self._kit), None
        try:
            with session.handling():
                ended = await self._guarded(session, ctx)
        except BaseException as error:  # noqa: BLE001 - as above
            ended, raised = outcome.failed(outcome.raised(error, self._kit.scrub)), error
        if ctx.cancelled:
            session.interrupt()
        suspension = await session.wait_for_commit(succeeded=raised is None)
        if session.fatal:
            ended = outcome.failed(session.fatal)
        elif suspension and not ctx.cancelled:
            ended = outcome.suspended(suspension)
        elif suspension:
            ended = outcome.failed(outcome.raised(asyncio.CancelledError(), self._kit.scrub))
        elif ended.error and not ctx.cancelled:
            if failure := outcome.call_behind(raised):
                session.journal.failed_on(failure)
            if failure is None or isinstance(failure, _BadOutput):
                with suppress(asyncio.CancelledError):  # It may read the store, and the attempt's time may run out.
                    await session.handler_failed(on_output=failure is not None)
        await session.close()
        stragglers = tuple(task for task in session.stragglers if not task.done())
        return replace(ended, stragglers=stragglers, readings=session.readings)

    async def _guarded(self, session: CallTracker, ctx: Context) -> Outcome:
        request, screening, journal = session.request, self._kit.screening, session.journal
        session.payload = await screening.screen(session, "input", session.payload)
        # A guard may make the task wait, and must then be shown the same output again.
        briefing, versions = session.team.briefing, session.team.owned_versions
        key = journal.key("output", len(briefing.feedback), versions) if screening.covers("output") else ""
        entry = journal.find(key)
        if entry is None:
            ended = await self._handle(request, session.payload, ctx, session)
            if not session.stepping_aside:
                await session.refuse_unmatched()
            if not key:
                return ended
            if session.stepping_aside:
                await session.block()
            entry = journal.add(key, "checkpoint", "output", done=True, result=jsonvalue.loads(ended.payload))
        result = Result(**entry.result)
        try:
            passed = await screening.screen(session, "output", result.output, entry)
            if passed is result.output:
                return outcome.succeeded(result, ANY_JSON, result.effects)
            role = self._kit.role
            fixed = briefing.insists or (briefing.expects and role.model and role.output is None)
            shape = DeclaredType.of(briefing.expects, "output") if fixed else self._job.declared_output
            rewritten = self._job.result_of(shape.plain(shape.load(passed)))
        except InvalidInput as error:
            raise blaming(
                CallFailed(Code.BLOCKED, f"a guard's rewrite is not a valid output: {error}"), entry
            ) from None
        except CallFailed as failure:
            if failure.code == Code.BLOCKED:
                await session.handler_failed(on_output=True)
            raise
        # The notes may repeat what the guard has taken out, and so may the fields that a model writes to the board.
        effects = board_effects(session.team, rewritten.output) if self._kit.role.model else result.effects
        return outcome.succeeded(
            replace(rewritten, confidence=result.confidence, usage=result.usage), ANY_JSON, effects
        )

    async def _handle(self, request: Envelope, payload: Any, ctx: Context, session: CallTracker | None) -> Outcome:
        job = self._job
        # The payload is checked against evidence later, so the handler gets a copy that it may change.
        cited = self._kit.role.evidence == "required" and not self._kit.role.model
        try:
            value = job.input.load(ANY_JSON.plain(payload) if cited else payload)
        except InvalidInput as error:
            raise CallFailed(error.code, f"the handler's input is not valid: {error}") from None
        interrupt = session.interrupt if session else None
        returned = await call_function(
            lambda: self._call(value, ctx), is_async=job.is_async, threads=self._threads, on_cancel=interrupt
        )
        try:
            ended = outcome.succeeded(returned, job.output, session.team.effects() if session else None)
            if session and session.team.briefing.insists:
                DeclaredType.of(session.team.briefing.expects, "output").load(jsonvalue.loads(ended.payload)["output"])
        except TooLarge as error:
            raise CallFailed(Code.TOO_LARGE, f"the handler's output: {error}") from None
        except InvalidInput as error:
            raise _BadOutput(
                Code.INVALID_OUTPUT, f"the handler's output is not valid: {error}", retryable=True
            ) from None
        if cited:
            _check_evidence(Result(**jsonvalue.loads(ended.payload)), payload, session)
        if least := request.min_confidence:
            _check_confidence(returned.confidence if isinstance(returned, Result) else None, least)
        return ended


class _BadOutput(CallFailed):
    """It is retried, as a handler that asks a model may do better next time."""


def _check_evidence(result: Result[Any], payload: Any, session: CallTracker | None) -> None:
    from rolemesh_agents.guards.evidence import check_evidence

    if problems := check_evidence(result.output, result.evidence, payload, session.received if session else ()):
        raise _BadOutput(Code.INVALID_OUTPUT, f"the evidence does not hold: {'; '.join(problems)}", retryable=True)


def _check_confidence(confidence: float | None, least: float) -> None:
    if confidence is None or float(confidence) < least:
        found = "the result gives no confidence" if confidence is None else f"the result's confidence is {confidence}"
        raise _BadOutput(Code.LOW_CONFIDENCE, f"{found}, and min_confidence is {least:g}", retryable=True)
