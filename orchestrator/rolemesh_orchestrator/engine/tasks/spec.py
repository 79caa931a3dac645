"""A TaskSpec holds a task's settings, and makes the task's tickets, envelopes and dead letters from them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from rolemesh_orchestrator.engine.tasks import losses
from rolemesh_orchestrator.engine.tasks.continuation import Continuation
from rolemesh_orchestrator.engine.tree import RunState
from rolemesh_protocol import ids, jsonvalue
from rolemesh_protocol.bounds import INLINE_BYTES
from rolemesh_protocol.dispatch.limit_needs import LimitNeeds, run_scope
from rolemesh_protocol.dispatch.tickets import LimitNeed, Ticket
from rolemesh_protocol.messages.envelope import ORCHESTRATOR, Envelope
from rolemesh_protocol.messages.result import default_budget
from rolemesh_protocol.runs.paths import step_of
from rolemesh_protocol.runs.records import DeadLetter, FailedAttempt
from rolemesh_protocol.runs.states import TaskState


class Renderable(Protocol):
    """A value that is filled in from a scope: a template, or the input of a step in a plan."""

    @property
    def steps(self) -> frozenset[str]: ...

    def render(self, scope: Mapping[str, Any]) -> Any: ...


@dataclass(frozen=True)
class TaskSpec:
    """The settings of a role, with the overrides of the step that uses it."""

    role: str
    input: Renderable
    timeout: float
    queue_timeout: float | None
    retries: int
    backoff: float
    needs: LimitNeeds
    min_confidence: float | None
    delegate: Callable[[str], "TaskSpec | None"]
    """Gives the spec of another role, or None if this role may not delegate to it."""
    max_depth: int
    reads: tuple[str, ...]
    """The blackboard's keys that the role reads."""
    choices: tuple["TaskSpec", ...] = ()
    """The spec for each role, if the task may go to any of several."""
    cache: float | None = None
    keep_stale: bool = False
    """Whether to cache the result for `on_error: cached`."""
    undoable: bool = False
    undoes: str | None = None
    """The step that this task reverses. Such a task has no deadline, and only the default budget."""

    def of_role(self, role: str) -> "TaskSpec":
        return next(each for each in self.choices if each.role == role) if self.choices else self

    def _needs(self, run: RunState, state: TaskState) -> tuple[LimitNeed, ...]:
        if not self.needs:
            return ()
        scope = run_scope(run.head.tenant, run.head.thread, run.values.get(run.head.metadata))
        return self.needs.of(scope | {"input": run.values.get(state.input)})

    def ticket(
        self, run: RunState, state: TaskState, choices: tuple["TaskSpec", ...], cache_input: str | None
    ) -> Ticket:
        """What dispatch needs to know of the task while it is ready."""
        head = run.head
        return Ticket(
            ids.task_id(run.id, state.number),
            self.role,
            (-head.priority, head.root_submitted_at or head.due_at, state.number),
            () if choices else self._needs(run, state),
            # This counts failures that used no retry too, so that the tasks that a breaker holds probe in rotation.
            failures=state.attempt - 1,
            suspect=state.losses >= losses.ISOLATE_AFTER_LOSSES,
            alone=state.losses >= losses.ALONE_AFTER_LOSSES,
            cache_input=cache_input,
            cache_age=self.cache or 0,
            choices=tuple(each.role for each in choices),
            choice_needs=tuple(each._needs(run, state) for each in choices),
        )

    def dead_letter(self, run: RunState, state: TaskState, path: str, request: bytes) -> DeadLetter:
        assert state.error
        return DeadLetter(
            id=ids.task_id(run.id, state.number),
            kind="undo" if self.undoes else "task",
            at=run.now,
            code=state.error.code,
            message=state.error.message,
            role=state.role,
            run_id=run.id,
            tenant=run.head.tenant,
            workflow=run.head.workflow,
            step=self.undoes or step_of(path),
            path=path,
            attempts=tuple(FailedAttempt.model_validate(run.values.get(error)) for error in state.errors),
            envelope=jsonvalue.loads(request),
        )

    def envelope(
        self,
        run: RunState,
        state: TaskState,
        step: str,
        briefing: dict[str, Any],
        continuation: Continuation | None,
        *,
        delegates_at_work: bool,
    ) -> bytes:
        """The envelope for the task's current offer."""
        head = run.head
        task = ids.task_id(run.id, state.number)
        payload = run.values.encoded[state.input] if state.input else b"null"
        inline = len(payload) <= INLINE_BYTES
        delegated_budget = default_budget(state.budget_scope) if state.budget_scope else None
        encoded_briefing = jsonvalue.dumps(briefing) if briefing else b""
        briefing_ref = run.values.put_record(encoded_briefing) if len(encoded_briefing) > INLINE_BYTES else None
        envelope = Envelope(
            msg_id=ids.offer_id(task, state.turn),
            sender=ORCHESTRATOR,
            receiver=self.role,
            msg_type="request",
            run_id=run.id,
            task_id=task,
            attempt=state.attempt,
            step=step,
            payload_ref=None if inline else state.input,
            timestamp=run.now,
            deadline=None if self.undoes else head.deadline,
            priority=head.priority,
            depth=head.depth,
            traceparent=ids.span_for(head.traceparent, run.id, run.is_traced(head.traceparent)),
            timeout=self.timeout,
            idempotency_key=state.key,
            metadata=run.values.get(head.metadata),
            isolate=state.losses >= losses.ISOLATE_AFTER_LOSSES,
            undoable=self.undoable,
            budgets=None if self.undoes else head.budgets or delegated_budget,
            min_confidence=self.min_confidence,
            tenant=head.tenant,
            workflow=head.workflow,
            thread=head.thread,
            ready_at=state.started_at,
            round=state.round or None,
            last_attempt=state.failures >= self.retries or None,
            retries=state.failures or None,
            delegates_at_work=delegates_at_work or None,
            briefing=briefing if briefing and not briefing_ref else None,
            briefing_ref=briefing_ref,
            warm=continuation.handler if continuation else None,
            settlements=continuation.settlements if continuation else None,
        )
        return envelope.encode(payload if inline else b"null")
