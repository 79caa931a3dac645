"""A task is one request to one role, through all of its attempts.

A result is committed once: only the current offer can answer, and only from the role that it was sent to.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from rolemesh_orchestrator.engine import blackboard, commands
from rolemesh_orchestrator.engine.tasks import losses, outage, results, transitions
from rolemesh_orchestrator.engine.tasks.continuation import Continuation
from rolemesh_orchestrator.engine.tasks.spec import TaskSpec
from rolemesh_orchestrator.engine.tree import Node
from rolemesh_protocol import ids, jsonvalue
from rolemesh_protocol.cache_keys import RUN_ATTRIBUTES, CacheInput, RunAttribute, entry_name
from rolemesh_protocol.dispatch.tickets import Ticket
from rolemesh_protocol.duration import format_duration
from rolemesh_protocol.errors import Code, RolemeshError
from rolemesh_protocol.inbox.events import Lost, Returned
from rolemesh_protocol.messages.result import NO_USAGE, AttemptError, Failure, Result, Usage, readable
from rolemesh_protocol.runs import history
from rolemesh_protocol.runs.backoff import backoff
from rolemesh_protocol.runs.records import FailedAttempt
from rolemesh_protocol.runs.states import Halt, Status, TaskState

OVERRUN = 60.0
"""Workers enforce timeouts themselves. If a worker has not replied this long after one, its lease is revoked."""

STOP_GRACE = 3.0
"""The seconds that a worker has to end an attempt after it was told to stop."""

NEWER_PAUSE = 0.25
"""The seconds before a task is offered again, when a worker handed it back because its envelope is too new."""

_ERRORS_KEPT = 101
"""This covers a first attempt and the most `retries` that mesh.yaml allows."""
_BUSY = frozenset({Status.READY, Status.OFFERED, Status.RUNNING, Status.BACKOFF})


class TaskOffer(NamedTuple):
    """One delivery of a task: the offer's id, and the encoded envelope to put on the role's queue."""

    offer: str
    envelope: bytes
    expires: float | None
    """From this time on, no worker can claim the offer."""
    channel: str | None
    """The channel of the worker that keeps the handler warm. The envelope goes there, and not on the queue."""


class Task(Node[TaskState]):
    """The node for a task. It offers the task, takes the reply, and retries or fails."""

    def __init__(self, spec: TaskSpec) -> None:
        super().__init__(TaskState(kind="task", role=spec.role))
        self._step_spec = spec
        self.id = ""
        """Empty until the task has its number."""
        self.reads: Sequence[RunAttribute] = RUN_ATTRIBUTES
        """The run's attributes that the result depends on, for the task that delegated to this one. Not stored."""

    @property
    def _spec(self) -> TaskSpec:
        return self._step_spec.of_role(self.state.role)

    @property
    def offer_id(self) -> str:
        return ids.offer_id(self.id, self.state.turn)

    @property
    def step(self) -> str:
        return self._spec.undoes or super().step

    @property
    def is_cacheable(self) -> bool:
        return self.succeeded

    def on_restored(self) -> None:
        self.id = ids.task_id(self.run.id, self.state.number)
        self.run.paths_by_id[self.id] = self.path
        self.run.set_activity(self.path, busy=self.state.status in _BUSY)

    def set_status(self, status: Status) -> None:
        was_busy = self.state.status in _BUSY
        if self.state.status is Status.BACKOFF:
            self.run.commands.append(commands.EndBackoff(self.id))
        self.state.status = transitions.check(self.state.status, status)
        self.mark_changed()
        if was_busy != (status in _BUSY):
            self.run.set_activity(self.path, busy=not was_busy)

    def undo_targets(self) -> list[Node[Any]]:
        return [self] if self.succeeded else []

    def start(self) -> None:
        state = self.state
        self.close_dead_letter()
        if state.status is Status.FAILED:
            state.round += 1
        self.begin(Status.NEW)
        state.failures = state.losses = state.crashes = 0
        state.queue_by = state.held_since = None
        state.briefed = False
        try:
            if not state.number:
                state.number = self.run.next_number()
                self.on_restored()
                state.key = state.key or jsonvalue.digest(f"{self.id} {self.run.head.traceparent}".encode())
                state.input = (self.run.root.state.corrections or {}).get(self.path, state.input)
            state.input = state.input or self.run.values.put(self._spec.input.render(self.scope()))
            self._enqueue()
        except RolemeshError as error:
            self.fail(error)
        else:
            self.run.record(history.TaskReady(self.path, self.id, state.role, state.input))

    def correct(self, value: Any) -> None:
        """Replace the task's input. That makes it another request, so it gets another idempotency key."""
        self.state.input = self.run.values.put(value)
        self.state.key = jsonvalue.digest(f"{self.state.key} {self.state.input}".encode())
        self.mark_changed()

    def cache_input(self) -> CacheInput:
        return self.run.head.cache_input(self.run.values.get(self.state.input), self._spec.min_confidence)

    def _enqueue(self) -> None:
        state, spec = self.state, self._spec
        # Delegates and approvals belong to the role that asked for them, so a task that has any stays with it.
        ticket = self._ticket(() if self.children else self._step_spec.choices)
        if spec.queue_timeout and state.queue_by is None:
            state.queue_by = self.run.now + spec.queue_timeout
        self.set_status(Status.READY)
        self.set_timer(state.queue_by)
        self.run.commands.append(commands.Enqueue(ticket))

    def _ticket(self, choices: tuple[TaskSpec, ...]) -> Ticket:
        cache = self.cache_input() if self._spec.cache else None
        ticket = self._spec.ticket(self.run, self.state, choices, cache.request if cache else None)
        ticket.cache_keys = cache.keys() if cache else ()
        ticket.has_fallback = outage.has_fallback(self)
        return ticket

    def _envelope(self, continuation: Continuation | None = None) -> bytes:
        run, state, spec = self.run, self.state, self._spec
        briefing = dict(run.values.get(state.briefing) or ())
        if run.head.pinned:
            briefing["pinned"] = run.values.get(run.head.pinned)
        if run.board_keys and (board := blackboard.briefing(self, spec.reads)):
            briefing["board"] = board
        return spec.envelope(run, state, self.step, briefing, continuation, delegates_at_work=self._has_work_below())

    def _has_work_below(self) -> bool:
        return False

    # What dispatch decides.

    def assign(self, role: str) -> None:
        if role != self.state.role:
            self.state.briefed = False
        self.state.role = role
        self.mark_changed()
        try:
            self.run.commands.append(commands.Enqueue(self._ticket(())))
        except RolemeshError as error:
            self.fail(error)

    def _offer(self, continuation: Continuation | None) -> TaskOffer:
        if self.run.board_keys and not self.state.briefed:
            self.state.briefed = True
            blackboard.read(self, blackboard.visible_keys(self.run, self.state.role, self._spec.reads))
        self.set_status(Status.OFFERED)
        self.state.turn += 1
        deadlines = (self.state.queue_by, None if self._spec.undoes else self.run.head.deadline)
        expires = min(filter(None, deadlines), default=None)
        channel = continuation.handler.channel if continuation else None
        return TaskOffer(self.offer_id, self._envelope(continuation), expires, channel)

    def cache_hit(self, result: Result[Any]) -> None:
        self.state.cached = True
        self.run.mark_running()
        self.run.record(history.CacheHit(self.path))
        self._accept(result)

    # What becomes of an offer.

    def on_started(self, worker: str | None) -> None:
        if self.state.status is not Status.OFFERED:
            return
        self.set_status(Status.RUNNING)
        self.state.worker = worker
        self.state.queue_by = None
        self.run.mark_running()
        if not self.state.throttled:
            self.run.record(history.AttemptStarted(self.path, self.state.attempt, worker))
        self.set_timer(self.run.now + self._spec.timeout + OVERRUN)
        self.on_halt()  # The task may have been halted while its offer was on the way.

    def charge(self, usage: Usage, *, budgeted: bool) -> None:
        """Add usage to the task and the run. `budgeted` usage was already counted against the budgets in the store."""
        state, head = self.state, self.run.head
        state.usage = (state.usage or NO_USAGE) + usage
        head.usage += usage
        self.mark_changed()
        scopes = () if budgeted else tuple(budget.scope for budget in head.budgets)
        self.run.commands.append(commands.ChargeUsage(state.role, usage, scopes, reported=not budgeted))

    def on_replied(self, outcome: Result[Any] | AttemptError, code_version: str | None) -> None:
        self.on_started(None)
        spec = self._spec
        self.state.throttled = False
        if outcome.usage:
            self.charge(outcome.usage, budgeted=False)
        if isinstance(outcome, AttemptError):
            if outcome.code == Code.WORKER_LOST:
                self._attempt_lost(outcome, alone=True)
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
        self.run.record(history.AttemptSucceeded(self.path, self.state.attempt))
        self._accept(outcome)
        if (spec.cache or spec.keep_stale) and code_version and not outcome.effects and self.is_cacheable:
            result = jsonvalue.dumps({"output": outcome.output, **results.notes_of(outcome)})
            cache_input = self.cache_input()
            self.state.cache_key = entry_name(spec.role, code_version, cache_input.key(self.reads))
            self.run.commands.append(
                commands.CacheResult(spec.role, code_version, cache_input, result, spec.cache or 0, self.reads)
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

    def on_returned(self, event: Returned) -> None:
        if self.state.status is Status.RUNNING:
            self.run.record(history.AttemptHandedBack(self.path, self.state.attempt))
        if event.reason == "newer" and not self.state.halt:
            self._back_off(NEWER_PAUSE)
        else:
            self._requeue()

    def on_lost(self, event: Lost) -> None:
        self.on_started(event.worker)
        if event.died:
            message = f"worker {event.worker} died or fell silent while it held the task"
            self._attempt_lost(AttemptError(code=Code.WORKER_LOST, message=message), alone=event.alone)
        else:
            message = f"worker {event.worker} did not answer within {format_duration(self._spec.timeout)}"
            self._attempt_failed(AttemptError(code=Code.TIMEOUT, message=message, retryable=True))

    def on_timer(self) -> None:
        state = self.state
        if state.status is Status.OFFERED:
            self.run.commands.append(commands.WithdrawOffer(state.role, self.offer_id))
        elif state.status is Status.RUNNING and state.worker:
            self.run.commands.append(commands.RevokeLease(state.worker, self.offer_id))
        elif state.status is Status.READY:
            self.fail(self._queue_timeout())
        else:
            self._requeue()

    def on_halt(self) -> None:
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
                self.set_timer(min(state.wake_at, self.run.now + STOP_GRACE))

    # Trying again, or giving up.

    def _requeue(self) -> None:
        if self.state.halt:
            self.end(Status.CANCELLED)
        elif self.state.queue_by is not None and self.run.now >= self.state.queue_by:
            self.fail(self._queue_timeout())
        else:
            self._enqueue()

    def _back_off(self, seconds: float) -> None:
        self.set_status(Status.BACKOFF)
        self.set_timer(self.run.now + seconds)
        reason = self.state.reason if self.state.throttled else None
        self.run.commands.append(commands.BeginBackoff(self.id, self.state.role, reason, self.run.now + seconds))

    def _queue_timeout(self) -> Failure:
        waited = format_duration(self._spec.queue_timeout or 0)
        message = f"the task waited {waited} for a worker of role {self.state.role}, or for its limits"
        return self._failure(Code.QUEUE_TIMEOUT, message)

    def _failure(self, code: str, message: str) -> Failure:
        return Failure(code=code, message=message, step=self.step)

    def _record_error(self, error: AttemptError, event: history.AttemptEnded) -> None:
        """Store the error of the current attempt, and move on to the next attempt's number."""
        state = self.state
        failed = FailedAttempt(**dict(error), attempt=state.attempt, at=self.run.now, worker=state.worker)
        stored = self.run.values.put_record(failed.model_dump_json(exclude_none=True).encode())
        state.errors = (*state.errors, stored)[-_ERRORS_KEPT:]
        self.run.record(event)
        state.attempt += 1
        state.briefed = False

    def _attempt_lost(self, error: AttemptError, *, alone: bool) -> None:
        """Deal with the death of the attempt's process. `alone` means that the process held no other task."""
        state = self.state
        self._record_error(error, history.AttemptLost(self.path, state.attempt, error.code, error.message, state.turn))
        self.run.commands.append(commands.CountLostAttempt(state.role))
        state.losses += 1
        if alone:
            state.crashes += 1
        if state.halt is not Halt.ABORT and (state.crashes >= losses.MAX_CRASHES or state.losses >= losses.MAX_LOSSES):
            message = f"{state.losses} processes died while they ran this task. The last: {error.message}"
            self.fail(self._failure(Code.WORKER_LOST, message))
        else:
            self._requeue()

    def _attempt_failed(self, error: AttemptError) -> None:
        state, spec = self.state, self._spec
        if state.halt is Halt.ABORT:
            self._record_error(error, history.AttemptStopped(self.path, state.attempt, error.code, error.message))
            self.end(Status.CANCELLED)
            return
        self._record_error(error, history.AttemptFailed(self.path, state.attempt, error.code, error.message))
        self.run.commands.append(commands.ReportAttempt(spec.role, not state.failures, error, self.id))
        if outage.is_outage(error) and spec.role in self.run.held_roles and not outage.has_fallback(self):
            # The breaker holds the task, so the attempt uses no retry and does not restart `queue_timeout`.
            state.held_since = state.held_since or self.run.now
            state.queue_by = state.held_since + spec.queue_timeout if spec.queue_timeout else None
        else:
            state.failures += 1
            state.held_since = None
        delay = backoff(spec.backoff, max(1, state.failures), state.key, error.after)
        deadline = None if spec.undoes else self.run.head.deadline
        if not error.retryable or state.failures > spec.retries:
            self.fail(self._failure(error.code, error.message))
        elif state.halt:
            self.end(Status.CANCELLED)
        elif deadline is not None and self.run.now + delay >= deadline:
            message = f"a retry in {format_duration(delay)} could not start before the deadline. {error.message}"
            self.fail(self._failure(Code.DEADLINE_EXCEEDED, message))
        else:
            self._back_off(delay)

    def end(self, status: Status) -> None:
        if self.state.status is Status.READY:
            self.run.commands.append(commands.Dequeue(self.id))
        super().end(status)
        if status is Status.FAILED and not self.failure_is_handled:
            self.store_dead_letters()

    def store_dead_letters(self) -> None:
        """Store this failed task as a dead letter."""
        state, run = self.state, self.run
        if not state.number or state.error is None:
            return
        state.letter = True
        self.mark_changed()
        letter = self._spec.dead_letter(run, state, self.path, self._envelope())
        run.commands.append(commands.StoreDeadLetter(letter))
        run.record(history.DeadLetterStored(self.path, self.id, letter.code, letter.message))

    def close_dead_letter(self) -> None:
        if self.state.letter:
            self.state.letter = False
            self.mark_changed()
            self.run.commands.append(commands.CloseDeadLetter(self.id, self.state.role))

    def drop(self) -> None:
        self.close_dead_letter()
        self.run.paths_by_id.pop(self.id, None)
        super().drop()
