"""This module tracks one attempt's calls in flight, and suspends the attempt when it has to wait.

Suspension is a flag and not an exception, because user code would catch an exception. Once the flag is set, new calls
block, and calls in flight finish and are recorded. Then the handler is cancelled, and whatever it returns is ignored.
If its worker keeps it warm instead, its calls stay paused until `resume` clears the flag.
"""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn, TypeVar

from rolemesh_agents.calls.handler_tasks import HandlerTasks, Pause
from rolemesh_agents.calls.journal import Journal
from rolemesh_agents.calls.measurements import Measurement
from rolemesh_agents.calls.outcome_order import OutcomeOrder
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.bounds import MAX_PARALLEL_DELEGATIONS
from rolemesh_protocol.errors import Code
from rolemesh_protocol.messages.envelope import Envelope
from rolemesh_protocol.messages.result import AttemptError
from rolemesh_protocol.messages.wait_reasons import WaitReason
from rolemesh_protocol.messages.waits import Delegation, Question, Settlement, SignalWait, Sleep, Suspension, Wait
from rolemesh_protocol.runs.calls import JournalEntry, LeaseLost

T = TypeVar("T")

_GATHER_SECONDS = 0.03
"""The delay between the first wait and the flag, so that calls which were made together get as far as they can."""

_CALLS_AFTER_EVICTION = 100
"""No timeout stops an evicted handler. If it keeps swallowing its cancellation, a later call never returns."""

_ENCLOSING_CALLS: ContextVar[tuple[asyncio.Task[Any], ...]] = ContextVar("enclosing_calls", default=())
"""The calls in flight that the current code runs in. An agent's tool may make calls of its own."""


def enclosing_calls() -> tuple[asyncio.Task[Any], ...]:
    return _ENCLOSING_CALLS.get()


class Suspend(Exception):
    """A call in flight raises this instead of waiting for long. The call is made again when the task resumes."""

    def __init__(self, seconds: float | None, reason: WaitReason | None = None) -> None:
        self.seconds = seconds
        self.reason = reason


class CallTracker:
    """The tracker runs one attempt's calls so that each is recorded, whatever the handler does meanwhile."""

    def __init__(self, request: Envelope, journal: Journal, replay_seconds: float) -> None:
        """`replay_seconds` is how long the handler's other branches get, after the last call, to replay a write."""
        self._request = request
        self._journal = journal
        self._replay_seconds = min(replay_seconds, request.timeout / 4) if request.timeout else replay_seconds
        self.loop = asyncio.get_running_loop()
        """The worker's loop."""
        self.measurements: list[Measurement] = []
        self.stopping = False
        """The flag that blocks new calls."""
        self._sleepers: set[asyncio.Event] = set()
        self.fatal: AttemptError | None = None
        """The error that ends the attempt, whatever the handler catches."""
        self.stragglers: set[asyncio.Future[Any]] = set()
        """Tool calls that have timed out, and whose threads have not stopped yet."""
        self._handler: asyncio.Task[Any] | None = None
        self._in_flight: dict[asyncio.Task[Any], bool] = {}
        """Calls in flight. True marks a call with side effects."""
        self._waiting_inside: Counter[asyncio.Task[Any]] = Counter()
        """The calls in flight that wait for a call of their own, and so must not keep the attempt from stopping."""
        self._blocked_inside: set[asyncio.Task[Any]] = set()
        self._active_at = time.monotonic()
        self._waits: dict[int, Wait] = {}
        """The waits that have not ended, by the numbers of their entries."""
        self._abandoned: set[int] = set()
        """The numbers of the waits that the handler has cancelled."""
        self._must_suspend = False
        """Whether something other than a wait suspends the attempt, such as a limit or a handover."""
        self._branch_is_ready = False
        """Whether a call has ended after the flag was set, so that its branch may have more to do at once."""
        self._resume_after: float | None = None
        self._reason: WaitReason | None = None
        self._handover: str | None = None
        self._suspending = False
        self._released = asyncio.Event()
        """It is set when blocked calls may raise CancelledError."""
        self._gathering: asyncio.TimerHandle | None = None
        self._tasks = HandlerTasks()
        self._order = OutcomeOrder(self._tasks)
        self._keep: Callable[[Suspension], bool] | None = None
        """This asks the worker to keep the handler warm. It is None once the handler can only be replayed."""
        self._pauses: list[Pause] = []
        self._cancellations_left = math.inf

    @property
    def ending(self) -> bool:
        """Whether the attempt is stopping, or is about to be suspended."""
        return self._suspending or self.stopping

    @property
    def unwinding(self) -> bool:
        """Whether the handler has been cancelled. Its `finally` blocks then run too early, so they record nothing."""
        return self._released.is_set()

    @property
    def in_sequence(self) -> bool:
        """Whether the handler itself runs the current code, and not one of several branches that it has started."""
        if asyncio.get_running_loop() is self.loop:
            return asyncio.current_task() is self._handler
        return len(asyncio.all_tasks()) == 1

    @property
    def _idle(self) -> bool:
        return all(self._waiting_inside[task] for task in self._in_flight)

    @property
    def cut_off(self) -> bool:
        """Whether the current call in flight made a call that was blocked. Then its result must not be recorded."""
        return asyncio.current_task() in self._blocked_inside

    async def on_worker_loop(self, call: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the worker's loop. A sync handler makes its calls from another loop, by `asyncio.run`."""
        if asyncio.get_running_loop() is not self.loop:
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(call, self.loop))
        steps = self._tasks.steps
        result = await call
        if self._tasks.has_branches and steps == self._tasks.steps:
            await asyncio.sleep(0)  # The call was replayed. When it was made, it let the other branches run.
        return result

    async def run(self, call: Callable[[], Coroutine[Any, Any, T]], *, acts: bool = False) -> T:
        """Make a call that is not in the journal. It finishes and is recorded even if its caller is cancelled."""
        while True:
            if acts:
                await self._match_writes()
            if not self.stopping:
                break
            await self._pause()
        task = self.loop.create_task(_enclosing(call))
        self._in_flight[task] = acts
        task.add_done_callback(self._call_ended)
        try:
            return await asyncio.shield(task)
        except (Suspend, LeaseLost):
            return await self.block()

    def _call_ended(self, task: asyncio.Task[Any]) -> None:
        del self._in_flight[task]
        self._active_at = time.monotonic()
        self._branch_is_ready |= self.stopping
        match None if task.cancelled() else task.exception():
            case Suspend(seconds=seconds, reason=reason):
                self._must_suspend = True
                self._reason = self._reason or reason
                self._suspend(seconds)
            case LeaseLost():
                self.abort(AttemptError(code=Code.WORKER_LOST, message="the lease was revoked", retryable=True))
        self._cancel_handler_if_idle()

    async def checkpoint(self, name: str, request: Any, compute: Callable[[], Awaitable[Any]]) -> JournalEntry:
        """Call `compute` once for all attempts, and record the JSON that it returns."""
        key = self._journal.next_key("checkpoint", name, request)

        async def record() -> JournalEntry:
            entry = self._journal.add_checkpoint(key, name, await compute())
            await self._journal.save()
            return entry

        return self._journal.find(key) or await self.run(record)

    async def wait_for_replays(self, waiting: Callable[[], bool]) -> None:
        """Give the handler's other branches time to replay their calls, for as long as `waiting` returns true."""
        with self._waiting():
            while waiting() and not self.stopping:
                if self._idle and time.monotonic() - self._active_at > self._replay_seconds:
                    return
                await asyncio.sleep(0.01)

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        self._waiting_inside.update(_ENCLOSING_CALLS.get())
        try:
            yield
        finally:
            self._waiting_inside.subtract(_ENCLOSING_CALLS.get())

    async def _match_writes(self) -> None:
        """Before a new write, make sure that this attempt has replayed every write of earlier attempts."""
        if self._journal.unmatched:
            self._active_at = time.monotonic()
            await asyncio.sleep(0.01)  # Calls that were made together are matched by then.
            await self._forget_harmless_delegations()
            await self.wait_for_replays(lambda: bool(self._journal.unmatched))
            if not self.stopping:
                await self.abort_if_writes_unmatched()

    async def abort_if_writes_unmatched(self) -> None:
        """An attempt that has skipped a recorded write has taken another path, so it may neither write nor succeed."""
        await self._forget_harmless_delegations()
        if unmatched := [entry.describe() for entry in self._journal.unmatched.values()]:
            self._journal.excuse_unmatched()
            message = (
                f"an earlier attempt called {' and '.join(unmatched[:4])}, and this one did not. "
                "Its arguments may depend on something that is not journalled: use ctx.now(), ctx.uuid() or "
                "ctx.checkpoint(). Redrive the task to go on regardless, which may repeat the write"
            )
            self.abort(AttemptError(code=Code.JOURNAL_MISMATCH, message=message))

    async def _forget_harmless_delegations(self) -> None:
        for entry in list(self._journal.unmatched.values()):
            may_still_write = self._request.delegates_at_work and entry.settlement is None
            if not (may_still_write or await self._journal.wrote(entry)):
                self._journal.unmatched.pop(entry.key, None)

    async def wait(self, key: str, what: Question | Delegation | Sleep | SignalWait) -> tuple[Settlement, JournalEntry]:
        """Return how the wait ended. Until the journal says, suspend the attempt. Only a warm handler then goes on."""
        if self.unwinding:
            await self.block()
        entry = self._journal.find(key) or await self._record_wait(key, what)
        wait = None
        try:
            while not (settlement := self._journal.settlement_of(entry)):
                self._waits[entry.number] = wait = wait or _wait_of(entry, what)
                self._suspend(None)
                await self._pause()
            await self._order.wait((settlement.order, entry.number), self._cancel_handler_if_idle)
        except asyncio.CancelledError:
            if not self.unwinding and _wait_of(entry, what).can_be_abandoned:
                self._abandon(entry.number)
            raise
        return settlement, entry

    async def _record_wait(self, key: str, what: Question | Delegation | Sleep | SignalWait) -> JournalEntry:
        assert not isinstance(what, Sleep), "a sleep is recorded first, because its entry holds its end"
        if isinstance(what, Delegation):
            return await self._record_delegation(key, what)
        if isinstance(what, SignalWait):
            return self._journal.add(key, "signal", what.name)
        if what.kind == "tool":
            await self._match_writes()
        return self._journal.add(key, "question", what.kind, what.model_dump(exclude_none=True))

    def abandon_open_waits(self) -> None:
        """The handler has returned, so it needs no sleep, signal or answer that a branch still waits for."""
        if not self.unwinding:
            for number in [number for number, wait in self._waits.items() if wait.can_be_abandoned]:
                self._abandon(number)

    def _abandon(self, number: int) -> None:
        """If that was the last wait, the attempt goes on, unless the flag may have blocked a call for good."""
        self._abandoned.add(number)
        was_last = self._waits.pop(number, None) and not self._waits
        if was_last and not (self._must_suspend or self.fatal or (self.stopping and not self._keep)):
            self.stopping = self._suspending = False
            if self._gathering:
                self._gathering.cancel()
            self._end_pauses()

    async def _record_delegation(self, key: str, delegation: Delegation) -> JournalEntry:
        if not delegation.guards:  # The new delegate may write.
            await self._match_writes()
            if self._journal.unmatched:
                await self.block()
        entry = self._journal.add(key, "delegation", delegation.role, delegation.input, acts=not delegation.guards)
        if not delegation.workflow:  # A child run has no single journal, so it always counts as a write.
            entry.delegate_key = jsonvalue.fingerprint([self._request.idempotency_key, entry.number, entry.at])
        return entry

    async def hand_over(self, reason: str) -> NoReturn:
        if self.unwinding:
            await self.block()
        self._handover = reason
        self._suspending = self._must_suspend = True
        self._stop()
        await self.block()

    def _suspend(self, seconds: float | None) -> None:
        if seconds is not None:
            self._keep = None
        if seconds is not None and (self._resume_after is None or seconds < self._resume_after):
            self._resume_after = seconds
        if not self.ending:
            self._suspending = True
            self._gathering = self.loop.call_later(_GATHER_SECONDS, self._end_gathering)

    def _end_gathering(self) -> None:
        if self._order.busy:
            self._gathering = self.loop.call_later(_GATHER_SECONDS, self._end_gathering)
        else:
            self._stop()

    def abort(self, error: AttemptError) -> None:
        """End the attempt with this error, whatever the handler catches."""
        self.fatal = self.fatal or error
        self._stop()

    def _stop(self) -> None:
        self.stopping = True
        for woken in self._sleepers:
            woken.set()
        self._cancel_handler_if_idle()

    async def sleep(self, seconds: float, woken: asyncio.Event) -> None:
        """Sleep until the time is up, the event is set, or the attempt starts to stop."""
        timer = self.loop.call_later(seconds, woken.set)
        self._sleepers.add(woken)
        try:
            await woken.wait()
        finally:
            timer.cancel()
            self._sleepers.remove(woken)
            woken.clear()

    def _cancel_handler_if_idle(self) -> None:
        if self._may_stay_warm:
            self._tasks.when_quiet(self._offer_to_stay_warm)
        elif self.stopping and self._idle and not self._released.is_set():
            if self._handler:
                self._handler.cancel()
            self._release()

    def _release(self) -> None:
        self._keep = self._gathering = None
        self._released.set()
        self._end_pauses()

    async def _pause(self) -> None:
        """Return when the warm handler goes on. If it is not kept warm, this blocks."""
        if self._keep and not _ENCLOSING_CALLS.get():
            pause = Pause()
            self._pauses.append(pause)
            self._tasks.when_quiet(self._offer_to_stay_warm)
            await pause
            if not self._released.is_set():
                return
        await self.block()

    def _end_pauses(self) -> None:
        for pause in self._pauses:
            if not pause.done():
                pause.set_result(None)
        self._pauses.clear()

    @property
    def _may_stay_warm(self) -> bool:
        return bool(self._keep and self._handler and self._waits and not self.fatal)

    def _offer_to_stay_warm(self) -> None:
        """If every task of the handler is paused, no more calls can gather, so the flag is set at once."""
        if not (self._keep and self._may_stay_warm) or self._in_flight or self._tasks.held or self._order.busy:
            return
        if self.stopping or self._tasks.all_paused:
            self.stopping = True
            if self._gathering:
                self._gathering.cancel()
            is_busy = self._journal.is_saving or not all(task.done() for task in self.stragglers)
            if is_busy or not self._tasks.all_watched or not self._keep(self._suspension()):
                self._keep = None
                self._stop()

    async def watching(self, handler: Coroutine[Any, Any, T], keep: Callable[[Suspension], bool] | None) -> T:
        """Run an async handler. `keep` is called each time that it could stay warm, and calls `hold` if it agrees."""
        self._keep = keep
        try:
            return await self._tasks.run(handler)
        finally:
            self._keep = None

    def hold(self, on_wake: Callable[[], None]) -> None:
        """Run none of the handler's code until `resume` or `evict`. If something wakes it, `on_wake` must evict it."""
        self._tasks.hold(on_wake)

    def resume(self) -> None:
        """Let a warm handler go on. Each wait that has not ended suspends the attempt again."""
        self.stopping = self._suspending = self._branch_is_ready = False
        self._waits = {}
        self._abandoned = set()
        self._tasks.let_go()
        self._end_pauses()

    def evict(self) -> None:
        """Cancel a warm handler."""
        self._keep = None
        self._cancellations_left = len(self._pauses) + _CALLS_AFTER_EVICTION
        self._tasks.let_cancel()
        self._stop()

    async def block(self) -> NoReturn:
        """Wait until the attempt has been stopped, and then raise CancelledError. So the handler cannot stay warm."""
        could_stay_warm = self._keep is not None
        self._keep = None
        self._blocked_inside.update(_ENCLOSING_CALLS.get())
        with self._waiting():
            if could_stay_warm or _ENCLOSING_CALLS.get():
                self._cancel_handler_if_idle()
            await self._released.wait()
        self._cancellations_left -= 1
        if self._cancellations_left < 0:
            await self.loop.create_future()
        await asyncio.sleep(0.001)  # A handler that swallows the error and calls again must not starve the loop.
        raise asyncio.CancelledError

    @contextmanager
    def running_handler(self) -> Iterator[None]:
        """Inside this block, the current asyncio task is the one that a suspension cancels."""
        self._handler = task = asyncio.current_task()
        try:
            yield
        finally:
            self._handler = None
            while task and task.uncancel():
                pass

    def interrupt(self) -> None:
        """Cancel all calls, because the worker has told the attempt to stop."""
        self.stopping = True
        self._release()
        for task in self._in_flight:
            task.cancel()

    async def drain(self, *, succeeded: bool) -> Suspension | None:
        """Wait for the calls in flight after the handler has ended. Return the suspension, if there is one."""
        was_cancelled = self.unwinding
        if succeeded:
            self.abandon_open_waits()
        self._stop()
        for task, acts in self._in_flight.items():
            if succeeded and not (acts or self._suspending):
                task.cancel()
        while self._in_flight:
            try:
                await asyncio.wait(list(self._in_flight))
            except asyncio.CancelledError:
                self.interrupt()
        self._release()
        return self._suspension() if self._suspending and (succeeded or was_cancelled) else None

    def _suspension(self) -> Suspension:
        """The leader starts all of a suspension's delegations in one batch. Those left out come in a later one."""
        later = set([key for key, wait in self._waits.items() if wait.delegation][MAX_PARALLEL_DELEGATIONS:])
        waits = tuple(wait for key, wait in self._waits.items() if key not in later)
        # A sleep or a signal must not hold up the calls of another branch, which may be what brings the signal about.
        goes_on = self._branch_is_ready and not self._must_suspend and any(wait.can_be_abandoned for wait in waits)
        return Suspension(
            waits=waits,
            abandoned=tuple(sorted(self._abandoned)),
            seconds=0 if goes_on else self._resume_after,
            reason=self._reason,
            handover=self._handover,
        )


def _wait_of(entry: JournalEntry, what: Question | Delegation | Sleep | SignalWait) -> Wait:
    match what:
        case Question():
            return Wait(key=entry.number, question=what)
        case Sleep():
            return Wait(key=entry.number, sleep=what)
        case SignalWait():
            return Wait(key=entry.number, signal=what)
    delegation = what.model_copy(update={"key": entry.delegate_key, "again": entry.delegate_failed})
    return Wait(key=entry.number, delegation=delegation)


async def _enclosing(call: Callable[[], Coroutine[Any, Any, T]]) -> T:
    task = asyncio.current_task()
    assert task
    outer = _ENCLOSING_CALLS.get()
    _ENCLOSING_CALLS.set((*outer, task))
    try:
        return await call()
    finally:
        # A task that its own context holds is freed only by the garbage collector. The collector closes an abandoned
        # call in some other task's context, which must stay as it is.
        if task in _ENCLOSING_CALLS.get():
            _ENCLOSING_CALLS.set(outer)
