"""One request to one role, through all of its attempts.

A result is committed once: only the current offer can answer, and only from the role that it was sent to.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from rolemesh_orchestrator.engine import commands
from rolemesh_orchestrator.engine.nodes.base import Node
from rolemesh_orchestrator.engine.tasks import outage, results, transitions
from rolemesh_orchestrator.engine.tasks.spec import TaskSpec
from rolemesh_protocol import ids, jsonvalue
from rolemesh_protocol.cache_keys import RUN_ATTRIBUTES, CacheInput, RunAttribute, entry_name
from rolemesh_protocol.dispatch.tickets import Ticket
from rolemesh_protocol.duration import format_duration
from rolemesh_protocol.errors import Code, RolemeshError
from rolemesh_protocol.inbox.events import Lost, Returned
from rolemesh_protocol.messages.result import NO_USAGE, AttemptError, Failure, Result, Usage, readable
from rolemesh_protocol.runs import backoff as retry
from rolemesh_protocol.runs.records import FailedAttempt
from rolemesh_protocol.runs.states import Halt, Status, TaskState

OVERRUN = 60.0
"""Workers enforce timeouts. This long after one, the lease of a worker that has not is revoked."""

STOP_GRACE = 3.0
NEWER_PAUSE = 0.25
_ERRORS_KEPT = 101
_BUSY = frozenset({Status.READY, Status.OFFERED, Status.RUNNING, Status.BACKOFF})


class TaskOffer(NamedTuple):
    offer: str
    envelope: bytes
    expires: float | None
    """From then on it cannot be claimed."""


class Task(Node[TaskState]):
    def __init__(self, spec: TaskSpec) -> None:
        super().__init__(TaskState(kind="task", role=spec.role))
        self._given = spec
        self.id = ""
        """Set by `restored`, once it has a number."""
        self.reads: Sequence[RunAttribute] = RUN_ATTRIBUTES
        """What its result read of the run, for the task that delegated to it. It is not stored."""

    @property
    def _spec(self) -> TaskSpec:
        return self._given.of_role(self.state.role)

    @property
    def offer_id(self) -> str:
        return ids.offer_id(self.id, self.state.turn)

    @property
    def step(self) -> str:
        return self._spec.undoes or super().step

    def restored(self) -> None:
        self.id = ids.task_id(self.run.id, self.state.number)
        self.run.tasks[self.id] = self.path
        self.run.classify(self.path, busy=self.state.status in _BUSY)

    def move(self, status: Status) -> None:
        was_busy, self.state.status = self.state.status in _BUSY, transitions.check(self.state.status, status)
        self.touch()
        if was_busy != (status in _BUSY):
            self.run.classify(self.path, busy=not was_busy)

    def undo_targets(self) -> list[Node[Any]]:
        return [self] if self.state.status is Status.SUCCEEDED else []

    def start(self) -> None:
        state = self.state
        self.close_letter()
        state.round += state.status is Status.FAILED
        self.begin(Status.NEW)
        state.failures = state.losses = state.crashes = 0
        state.queue_by, state.briefed = None, False
        state.held_since = None
        try:
            if not state.number:
                state.number = self.run.next_number()
                self.restored()
                state.key = state.key or jsonvalue.digest(f"{self.id} {self.run.head.traceparent}".encode())
                state.input = (self.run.nodes[""].state.corrections or {}).get(self.path, state.input)
            state.input = state.input or self.run.values.put(self._spec.input.render(self.scope()))
            self._enqueue()
        except RolemeshError as error:
            self.fail(error)
        else:
            self.run.record("task_ready", path=self.path, task=self.id, role=state.role, input=state.input)

    def correct(self, value: Any) -> None:
        """Another input is another request, so it gets another idempotency key."""
        self.state.input = self.run.values.put(value)
        self.state.key = jsonvalue.digest(f"{self.state.key} {self.state.input}".encode())
        self.touch()

    def cache_input(self) -> CacheInput:
        head = self.run.head
        request = [self.run.values.get(self.state.input), self._spec.min_confidence, head.pinned]
        return CacheInput.of(request, head.metadata, head.thread)

    def _enqueue(self) -> None:
        state, spec = self.state, self._spec
        # Delegates and approvals belong to the role that asked for them, so a task that has any stays with it.
        ticket = self._ticket(() if self.children else self._given.choices)
        if spec.queue_timeout and state.queue_by is None:
            state.queue_by = self.run.now + spec.queue_timeout
        self.move(Status.READY)
        self.wake(state.queue_by)
        self.run.commands.append(commands.Enqueue(ticket))

    def _ticket(self, choices: tuple[TaskSpec, ...]) -> Ticket:
        cache = self.cache_input() if self._spec.cache else None
        ticket = self._spec.ticket(self.run, self.state, choices, cache.request if cache else None)
        ticket.cache_keys = cache.keys() if cache else ()
        ticket.has_fallback = outage.has_fallback(self)
        return ticket

    def _request(self) -> bytes:
        run, state, spec = self.run, self.state, self._spec
        briefing = dict(run.values.get(state.briefing) or ())
        if run.head.pinned:
            briefing["pinned"] = run.values.get(run.head.pinned)
        if run.board.keys and (board := run.board.briefing(self, state.role, spec.reads)):
            briefing["board"] = board
        return spec.request(run, state, self.step, briefing)

    # What dispatch decides.

    def assign(self, role: str) -> None:
        self.state.briefed &= role == self.state.role
        self.state.role = role
        self.touch()
        try:
            self.run.commands.append(commands.Enqueue(self._ticket(())))
        except RolemeshError as error:
            self.fail(error)

    def offer(self) -> TaskOffer:
        if self.run.board.keys and not self.state.briefed:
            self.state.briefed = True
            self.run.board.note_reading(self, self.run.board.visible_to(self.state.role, self._spec.reads))
        self.move(Status.OFFERED)
        self.state.turn += 1
        clocks = (self.state.queue_by, None if self._spec.undoes else self.run.head.deadline)
        expires = min(filter(None, clocks), default=None)
        return TaskOffer(self.offer_id, self._request(), expires)

    def cache_hit(self, result: Result[Any]) -> None:
        self.state.cached = True
        self.run.mark_running()
        self.run.record("cache_hit", path=self.path)
        self._accept(result)

    # What becomes of an offer.

    def started(self, worker: str | None) -> None:
        if self.state.status is not Status.OFFERED:
            return
        self.move(Status.RUNNING)
        self.state.worker, self.state.queue_by = worker, None
        self.run.mark_running()
        if not self.state.throttled:
            self.run.record("attempt_started", path=self.path, attempt=self.state.attempt, worker=worker)
        self.wake(self.run.now + self._spec.timeout + OVERRUN)
        self.halted()

    def charge(self, usage: Usage, *, budgeted: bool) -> None:
        """`budgeted` usage was counted against the budgets when its call was settled."""
        state, head = self.state, self.run.head
        state.usage = (state.usage or NO_USAGE) + usage
        head.usage += usage
        self.touch()
        scopes = () if budgeted else tuple(budget.scope for budget in head.budgets)
        self.run.commands.append(commands.ChargeUsage(state.role, usage, scopes, reported=not budgeted))

    def replied(self, outcome: Result[Any] | AttemptError, revision: str | None) -> None:
        self.started(None)
        spec, self.state.throttled = self._spec, False
        if outcome.usage:
            self.charge(outcome.usage, budgeted=False)
        if isinstance(outcome, AttemptError):
            if outcome.code == Code.WORKER_LOST:
                self._lose(outcome, blamed=True)
            else:
                self._attempt_failed(outcome)
            return
        try:
            results.check_effects(self, outcome)
        except RolemeshError as refused:
            stale = refused.code == Code.STALE_WRITE
            self._attempt_failed(AttemptError(code=refused.code, message=str(refused), retryable=stale))
            return
        self.run.commands.append(commands.ReportAttempt(spec.role, not self.state.failures, None, self.id))
        self.run.record("attempt_succeeded", path=self.path, attempt=self.state.attempt)
        self._accept(outcome)
        if (
            (spec.cache or spec.keep_stale)
            and revision
            and not outcome.effects
            and self.state.status is Status.SUCCEEDED
        ):
            result = jsonvalue.dumps({"output": outcome.output, **results.notes_of(outcome)})
            given = self.cache_input()
            self.state.cache_key = entry_name(spec.role, revision, given.key(self.reads))
            self.run.commands.append(
                commands.CacheResult(spec.role, revision, given, result, spec.cache or 0, self.reads)
            )

    def _accept(self, result: Result[Any]) -> None:
        self.reads = result.reads
        try:
            stored = results.store_result(self.run, result)
            if result.effects and not (self.parent and self.parent.defers_effects):
                results.apply_effects(self, results.notes_of(result))
        except RolemeshError as error:
            self.fail(error)
            return
        for warning in result.warnings:
            self.run.warn(readable(f"step {self.step}: {warning}"), relayed=True)
        self.succeed(*stored)

    def returned(self, event: Returned) -> None:
        if self.state.status is Status.RUNNING:
            self.run.record("attempt_handed_back", path=self.path, attempt=self.state.attempt)
        if event.reason == "newer" and not self.state.halt:
            self._pause(NEWER_PAUSE)
        else:
            self._requeue()

    def lost(self, event: Lost) -> None:
        self.started(event.worker)
        if event.died:
            message = f"worker {event.worker} died or fell silent while it held the task"
            self._lose(AttemptError(code=Code.WORKER_LOST, message=message), blamed=event.alone)
        else:
            message = f"worker {event.worker} did not answer within {format_duration(self._spec.timeout)}"
            self._attempt_failed(AttemptError(code=Code.TIMEOUT, message=message, retryable=True))

    def timer(self) -> None:
        state = self.state
        if state.status is Status.OFFERED:
            self.run.commands.append(commands.WithdrawOffer(state.role, self.offer_id))
        elif state.status is Status.RUNNING and state.worker:
            self.run.commands.append(commands.RevokeLease(state.worker, self.offer_id))
        elif state.status is Status.READY:
            self.fail(self._queue_timeout())
        else:
            self._requeue()

    def halted(self) -> None:
        state = self.state
        if not state.halt:
            return
        if state.status is Status.OFFERED:
            self.run.commands.append(commands.WithdrawOffer(state.role, self.offer_id))
        elif state.status is not Status.RUNNING:
            self.end(Status.CANCELLED)
        elif state.halt is Halt.ABORT and state.worker:
            self.run.commands.append(commands.StopAttempt(state.worker, self.offer_id))
            if not self._spec.undoable and state.wake_at is not None:
                self.wake(min(state.wake_at, self.run.now + STOP_GRACE))

    # Trying again, or giving up.

    def _requeue(self) -> None:
        if self.state.halt:
            self.end(Status.CANCELLED)
        elif self.state.queue_by is not None and self.run.now >= self.state.queue_by:
            self.fail(self._queue_timeout())
        else:
            self._enqueue()

    def _pause(self, seconds: float) -> None:
        self.move(Status.BACKOFF)
        self.wake(self.run.now + seconds)

    def _queue_timeout(self) -> Failure:
        waited = format_duration(self._spec.queue_timeout or 0)
        message = f"the task waited {waited} for a worker of role {self.state.role}, or for its limits"
        return self._failure(Code.QUEUE_TIMEOUT, message)

    def _failure(self, code: str, message: str) -> Failure:
        return Failure(code=code, message=message, step=self.step)

    def _note(self, event: str, error: AttemptError, **details: Any) -> None:
        state = self.state
        failed = FailedAttempt(**dict(error), attempt=state.attempt, at=self.run.now, worker=state.worker)
        stored = self.run.values.put_record(failed.model_dump_json(exclude_none=True).encode())
        state.errors = (*state.errors, stored)[-_ERRORS_KEPT:]
        self.run.record(event, path=self.path, attempt=state.attempt, code=error.code, message=error.message, **details)
        state.attempt, state.briefed = state.attempt + 1, False

    def _lose(self, error: AttemptError, *, blamed: bool) -> None:
        state = self.state
        self._note("attempt_lost", error, offer=state.turn)
        state.losses += 1
        state.crashes += blamed
        if state.halt is not Halt.ABORT and (state.crashes >= retry.MAX_CRASHES or state.losses >= retry.MAX_LOSSES):
            message = f"{state.losses} processes died while they ran this task. The last: {error.message}"
            self.fail(self._failure(Code.WORKER_LOST, message))
        else:
            self._requeue()

    def _attempt_failed(self, error: AttemptError) -> None:
        state, spec = self.state, self._spec
        if state.halt is Halt.ABORT:
            self._note("attempt_stopped", error)
            self.end(Status.CANCELLED)
            return
        self._note("attempt_failed", error)
        self.run.commands.append(commands.ReportAttempt(spec.role, not state.failures, error, self.id))
        if outage.is_outage(error) and spec.role in self.run.held_roles and not outage.has_fallback(self):
            # The breaker holds the task, so the attempt uses no retry and does not restart `queue_timeout`.
            state.held_since = state.held_since or self.run.now
            state.queue_by = state.held_since + spec.queue_timeout if spec.queue_timeout else None
        else:
            state.failures += 1
            state.held_since = None
        delay = retry.backoff(spec.backoff, max(1, state.failures), state.key, error.after)
        deadline = None if spec.undoes else self.run.head.deadline
        if not error.retryable or state.failures > spec.retries:
            self.fail(self._failure(error.code, error.message))
        elif state.halt:
            self.end(Status.CANCELLED)
        elif deadline is not None and self.run.now + delay >= deadline:
            message = f"a retry in {format_duration(delay)} could not start before the deadline. {error.message}"
            self.fail(self._failure(Code.DEADLINE_EXCEEDED, message))
        else:
            self._pause(delay)

    def end(self, status: Status) -> None:
        if self.state.status is Status.READY:
            self.run.commands.append(commands.Dequeue(self.id))
        super().end(status)
        if status is Status.FAILED and not (self.parent and self.parent.handles(self)):
            self.give_up()

    def give_up(self) -> None:
        """File the failed task as a dead letter."""
        state, run = self.state, self.run
        if not state.number or state.error is None:
            return
        state.letter = True
        self.touch()
        letter = self._spec.dead_letter(run, state, self.path, self._request())
        run.commands.append(commands.StoreDeadLetter(letter))
        run.record("dead_letter", path=self.path, task=self.id, code=letter.code, message=letter.message)

    def close_letter(self) -> None:
        if self.state.letter:
            self.state.letter = False
            self.touch()
            self.run.commands.append(commands.CloseDeadLetter(self.id, self.state.role))

    def drop(self) -> None:
        self.close_letter()
        self.run.tasks.pop(self.id, None)
        super().drop()
