"""One attempt's calls: which are in flight, what they wait for, and whether the attempt must step aside.

Suspension is a flag, not an exception, which user code would catch. Once it is set, new calls block, calls in flight
finish and are recorded, and then the handler is cancelled and whatever it returns is ignored.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import count
from typing import Any, NoReturn, TypeVar

from rolemesh_agents.calls.journal import Journal
from rolemesh_agents.calls.measurements import Measurement
from rolemesh_agents.roles.team import Team
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.errors import CallFailed, Code
from rolemesh_protocol.messages.envelope import Envelope
from rolemesh_protocol.messages.result import AttemptError
from rolemesh_protocol.messages.waits import Delegation, Question, Settlement, Suspension, Wait
from rolemesh_protocol.runs.calls import AttemptStore, JournalEntry, LeaseLost, Receipt

T = TypeVar("T")

_GATHER_SECONDS = 0.03
"""Between the first wait and the flag, so that calls which were made together get as far as they can."""

_SETTLE_SECONDS = 5.0
"""How long other branches get to match a recorded write after their last call."""


class Suspend(Exception):
    """Raised by a call in flight that would otherwise wait for long. It is made again after the suspension."""

    def __init__(self, seconds: float | None) -> None:
        self.seconds = seconds


def blaming(failure: CallFailed, *entries: JournalEntry) -> CallFailed:
    failure.entries = tuple(entry.number for entry in entries)
    return failure


class CallTracker:
    def __init__(
        self, request: Envelope, payload: Any, ledger: AttemptStore, journal: Journal, team: Team, code: str
    ) -> None:
        """`code` is a digest of the role's definition and code."""
        self.team, self._code = team, code
        self.request, self.payload, self.ledger, self.journal = request, payload, ledger, journal
        self.loop = asyncio.get_running_loop()
        self.counts: Counter[str] = Counter()
        self.received: list[tuple[str, Any]] = []
        """What tools and delegates have returned: the sources that evidence may cite."""
        self.readings: list[Measurement] = []
        self.asked: set[int] = set()
        """The journal entries of the model calls that were made now, and not replayed."""
        self.waited = 0.0
        """Seconds spent waiting for limits."""
        self.stopping = asyncio.Event()
        """The flag."""
        self.fatal: AttemptError | None = None
        self.stragglers: set[asyncio.Future[Any]] = set()
        """Threads of tools that timed out, and have yet to stop."""
        self._handler: asyncio.Task[Any] | None = None
        self._flights: dict[asyncio.Task[Any], bool] = {}
        """With whether each acts."""
        self._active_at = time.monotonic()
        self._delegates_wrote: dict[str, bool] = {}
        self._waits: list[Wait] = []
        self._seconds: float | None = None
        self._handover: str | None = None
        self._suspending = False
        self._released = asyncio.Event()
        self._writing = asyncio.Lock()
        self._numbers = count(1)

    @property
    def stepping_aside(self) -> bool:
        return self._suspending or self.stopping.is_set()

    @cached_property
    def setting(self) -> str:
        """A digest of what may word the same request differently in another attempt: the code and the blackboard."""
        return jsonvalue.fingerprint(
            [self._code, {key: cell.version for key, cell in self.team.briefing.board.items()}]
        )

    def new_id(self) -> str:
        return str(next(self._numbers))

    def count(self, what: str, most: int, setting: str) -> None:
        """Replayed calls count too, so a crash does not start the count again."""
        self.counts[what] += 1
        if self.counts[what] > most:
            self.abort(AttemptError(code=Code.TOO_MANY_CALLS, message=f"the task has made {most} {what} ({setting})"))

    # Calls.

    async def save(self, receipt: Receipt | None = None) -> None:
        async with self._writing:
            if (entries := self.journal.take_unsaved()) or receipt:
                await self.ledger.write(entries, receipt)

    async def fly(self, call: Callable[[], Coroutine[Any, Any, T]], *, acts: bool = False) -> T:
        """Make a call that is not in the journal. Whatever its caller does, it finishes and is recorded."""
        if acts:
            await self.match_writes()
        if self.stopping.is_set():
            await self.block()
        flight = self.loop.create_task(call())
        self._flights[flight] = acts
        flight.add_done_callback(self._landed)
        try:
            return await asyncio.shield(flight)
        except (Suspend, LeaseLost):
            return await self.block()

    def _landed(self, flight: asyncio.Task[Any]) -> None:
        del self._flights[flight]
        self._active_at = time.monotonic()
        match None if flight.cancelled() else flight.exception():
            case Suspend(seconds=seconds):
                self._step_aside(seconds)
            case LeaseLost():
                self.abort(AttemptError(code=Code.WORKER_LOST, message="the lease was revoked", retryable=True))
        self._cancel_handler_if_quiet()

    async def checkpoint(self, name: str, request: Any, compute: Callable[[], Awaitable[Any]]) -> JournalEntry:
        """`compute` gives JSON, once for all attempts."""
        key = self.journal.key("checkpoint", name, request)

        async def record() -> JournalEntry:
            result = await compute()
            entry = self.journal.add(key, "checkpoint", name, done=True, result=result)
            await self.save()
            return entry

        return self.journal.find(key) or await self.fly(record)

    # Recorded writes.

    async def until_quiet(self, waiting: Callable[[], bool]) -> None:
        """Give the handler's other branches time to replay their calls, for as long as `waiting` holds."""
        longest = min(_SETTLE_SECONDS, self.request.timeout / 4) if self.request.timeout else _SETTLE_SECONDS
        while waiting() and not self.stopping.is_set():
            if not self._flights and time.monotonic() - self._active_at > longest:
                return
            await asyncio.sleep(0.01)

    async def match_writes(self) -> None:
        """An attempt that has gone another way than the one that wrote may neither write again nor succeed."""
        if self.journal.unmatched:
            self._active_at = time.monotonic()
            await asyncio.sleep(0.01)  # Calls that were made together are matched by then.
            await self._forget_harmless_delegations()
            await self.until_quiet(lambda: bool(self.journal.unmatched))
            if not self.stopping.is_set():
                await self.refuse_unmatched()

    async def refuse_unmatched(self) -> None:
        await self._forget_harmless_delegations()
        if unmatched := [entry.describe() for entry in self.journal.unmatched.values()]:
            self.journal.excuse_unmatched()
            message = (
                f"an earlier attempt called {' and '.join(unmatched[:4])}, and this one did not. "
                "Its arguments may depend on something that is not journalled: use ctx.now(), ctx.uuid() or "
                "ctx.checkpoint(). Redrive the task to go on regardless, which may repeat the write"
            )
            self.abort(AttemptError(code=Code.JOURNAL_MISMATCH, message=message))

    async def _forget_harmless_delegations(self) -> None:
        for entry in list(self.journal.unmatched.values()):
            if not await self.wrote(entry):
                self.journal.unmatched.pop(entry.key, None)

    async def wrote(self, entry: JournalEntry) -> bool:
        """Whether the call made a write. A delegation did if its delegate did, at any depth."""
        if entry.kind != "delegation":
            return entry.may_have_written
        if entry.delegate_key is None or (entry.settlement and entry.settlement.emitted):
            return entry.acts  # An entry of release 0.1.0 does not name its delegate's journal.
        if entry.delegate_key not in self._delegates_wrote:
            inner = await self.ledger.journal(entry.delegate_key)
            self._delegates_wrote[entry.delegate_key] = any([await self.wrote(each) for each in inner])
        return self._delegates_wrote[entry.delegate_key]

    async def latest_binding(self, entries: Iterable[JournalEntry]) -> int:
        """The highest number among these, leaving out delegates that failed without a write. 0 if there is none."""
        for entry in sorted(entries, key=lambda entry: -entry.number):
            if not entry.delegate_failed or await self.wrote(entry):
                return entry.number
        return 0

    async def handler_failed(self, *, on_output: bool) -> None:
        """Have the models asked again, back to the last write."""
        last_write = await self.latest_binding(self.journal.acting())
        self.journal.handler_failed(on_output=on_output, last_write=last_write)

    # Waits.

    async def wait(self, key: str, what: Question | Delegation) -> tuple[Settlement, JournalEntry]:
        """How the wait ended, if the journal says. Otherwise this never returns."""
        entry = self.journal.find(key)
        if entry and (settlement := self.journal.settlement_of(entry)):
            return settlement, entry
        if isinstance(what, Question):
            if entry is None and what.kind == "tool":
                await self.match_writes()
            entry = entry or self.journal.add(key, "question", what.kind, what.model_dump(exclude_none=True))
            self._waits.append(Wait(key=entry.number, question=what))
        else:
            entry = entry or await self._record_delegation(key, what)
            delegation = what.model_copy(update={"key": entry.delegate_key, "again": entry.delegate_failed})
            self._waits.append(Wait(key=entry.number, delegation=delegation))
        self._step_aside(None)
        return await self.block()

    async def _record_delegation(self, key: str, delegation: Delegation) -> JournalEntry:
        if not delegation.guards:  # The new delegate may write.
            await self.match_writes()
            if self.journal.unmatched:
                await self.block()
        entry = self.journal.add(key, "delegation", delegation.role, delegation.input, acts=not delegation.guards)
        entry.delegate_key = jsonvalue.fingerprint([self.request.idempotency_key, entry.number, entry.at])
        return entry

    async def hand_over(self, reason: str) -> NoReturn:
        self._handover, self._suspending = reason, True
        self._stop()
        await self.block()

    def _step_aside(self, seconds: float | None) -> None:
        if seconds is not None:
            self._seconds = min(seconds, seconds if self._seconds is None else self._seconds)
        if not self._suspending and not self.stopping.is_set():
            self._suspending = True
            self.loop.call_later(_GATHER_SECONDS, self._stop)

    def abort(self, error: AttemptError) -> None:
        """End the attempt with this error, whatever the handler catches."""
        self.fatal = self.fatal or error
        self._stop()

    def _stop(self) -> None:
        self.stopping.set()
        self._cancel_handler_if_quiet()

    def _cancel_handler_if_quiet(self) -> None:
        if self.stopping.is_set() and not self._flights and self._handler and not self._released.is_set():
            self._handler.cancel()
            self._released.set()

    async def block(self) -> NoReturn:
        await self._released.wait()
        await asyncio.sleep(0.001)  # A handler that swallows this and calls again must not starve the loop.
        raise asyncio.CancelledError

    # The attempt around them.

    @contextmanager
    def handling(self) -> Iterator[None]:
        """While the task that enters this runs the handler, it can be cancelled for a suspension."""
        self._handler = task = asyncio.current_task()
        try:
            yield
        finally:
            self._handler = None
            while task and task.uncancel():
                pass

    def interrupt(self) -> None:
        """The attempt was told to stop."""
        self.stopping.set()
        self._released.set()
        for flight in self._flights:
            flight.cancel()

    async def wait_for_commit(self, *, succeeded: bool) -> Suspension | None:
        """Once the handler has ended, let its calls end. Says why the attempt steps aside, if it does."""
        cut_short = self._released.is_set()
        self.stopping.set()
        for flight, acts in self._flights.items():
            if succeeded and not (acts or self._suspending):
                flight.cancel()
        while self._flights:
            try:
                await asyncio.wait(list(self._flights))
            except asyncio.CancelledError:
                self.interrupt()
        self._released.set()
        if not self._suspending or not (succeeded or cut_short):
            return None
        return Suspension(waits=tuple(self._waits), seconds=self._seconds, handover=self._handover)

    async def close(self) -> None:
        with suppress(LeaseLost, asyncio.CancelledError):
            await self.save()
