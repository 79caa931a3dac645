"""This module records the spans of runs, of waits for people and of lost attempts.

Each span is created when it ends, from stored state and with a derived id. It can therefore end under another leader
than the one under which it began.
"""

from typing import TYPE_CHECKING, Any

from rolemesh_broker.store.archive.copies import redriven_from
from rolemesh_orchestrator.engine.nodes.decision import Decision
from rolemesh_orchestrator.engine.nodes.task import Task
from rolemesh_orchestrator.engine.tree import RunState
from rolemesh_orchestrator.service.observers import CommittedBatch
from rolemesh_protocol import ids
from rolemesh_protocol.runs import history
from rolemesh_protocol.runs.records import RunHead, RunStatus

if TYPE_CHECKING:
    from rolemesh_broker.process.otlp import Span, Tracing

_RESUMED = "!resumed"
"""The time of a resume is kept under this key, which is no node's path."""


def _run_span(head: RunHead, run_id: str) -> str:
    return ids.span_for(head.traceparent, run_id, sampled=True)


def _parent_span(head: RunHead) -> str | None:
    """Find a run's parent span. A fork that redrives shares its original's trace, and a fork from a step does not."""
    if cause := ids.parent_of(head.id) or redriven_from(head) or head.origin:
        return _run_span(head, cause)
    caller = ids.caller_of(head.traceparent)
    return caller and f"{caller[:-2]}01"  # The sampled flag is set, because the sampler may have overruled the caller.


class SpanRecorder:
    """The span recorder is an observer that turns committed history events into spans."""

    def __init__(self, tracing: "Tracing") -> None:
        self._tracing = tracing
        self._began: dict[str, dict[str, float]] = {}
        """By run and path, the time at which this leader saw an attempt or a wait begin."""

    def term_ended(self) -> None:
        self._began.clear()

    def committed(self, batch: CommittedBatch) -> None:
        for run, events, ended in batch.runs:
            if not events or not self._tracing.samples(run.head.traceparent):
                continue
            began = self._began.setdefault(run.id, {})
            is_new_fork = isinstance(events[0], history.RunSubmitted) and events[0].forked_from
            for event in events:
                match event:
                    case history.AttemptStarted() | history.PersonAsked():
                        began[event.path] = event.at
                    case history.AttemptSucceeded():
                        began.pop(event.path, None)
                    case history.AttemptLost():
                        self._record_lost_attempt(run, event, began.pop(event.path, event.at))
                    case history.ApprovalClosed():
                        self._record_wait(run, event, began.pop(event.path, event.at))
                    case history.RunResumed() if not is_new_fork:
                        began[_RESUMED] = event.at
                    case history.RunEnded():
                        self._record_run(run.head, event, began.pop(_RESUMED, None))
            if ended or not began:
                del self._began[run.id]

    def _start(self, head: RunHead, name: str, key: str, at: float, attributes: dict[str, Any]) -> "Span":
        """Start the run's own span if `key` is the run's id, and otherwise a span inside it."""
        run_span = _run_span(head, head.id)
        attributes |= {
            "rolemesh.run.id": head.id,
            "rolemesh.tenant": head.tenant,
            "gen_ai.conversation.id": head.thread,
        }
        if key == head.id:
            return self._tracing.start(name, attributes, own=run_span, parent=_parent_span(head), at=at)
        return self._tracing.start(name, attributes, own=ids.inner_span(run_span, key), parent=run_span, at=at)

    def _record_run(self, head: RunHead, event: history.RunEnded, resumed_at: float | None) -> None:
        """A resumed run's span has been exported already, so the work after the resume gets a span inside it."""
        attributes = {
            "gen_ai.operation.name": "invoke_workflow",
            "gen_ai.workflow.name": head.workflow,
            "rolemesh.outcome": event.status.value,
            "rolemesh.resumed": True if resumed_at else None,
            "rolemesh.cost_usd": head.usage.usd,
        }
        key = f"{head.id} {resumed_at}" if resumed_at else head.id
        began_at = resumed_at or head.submitted_at
        span = self._start(head, f"invoke_workflow {head.workflow}", key, began_at, attributes)
        if event.status is RunStatus.FAILED:
            span.fail(event.code or "_OTHER", event.message)
        span.end(max(began_at, event.at))

    def _record_wait(self, run: RunState, event: history.ApprovalClosed, asked_at: float) -> None:
        attributes: dict[str, Any] = {"rolemesh.approval.id": event.approval, "rolemesh.outcome": event.status}
        node = run.nodes.get(event.path)
        if isinstance(node, Decision) and node.state.approval and (asked := node.approval).id == event.approval:
            asked_at = asked.asked_at
            attributes |= {"rolemesh.approval.kind": asked.kind, "rolemesh.step": asked.step}
        span = self._start(run.head, "wait_for_person", event.approval, asked_at, attributes)
        span.end(max(asked_at, event.at))

    def _record_lost_attempt(self, run: RunState, event: history.AttemptLost, began_at: float) -> None:
        """Replace the span that was lost with the worker, because the calls that it had exported need their parent."""
        task = run.nodes.get(event.path)
        if not isinstance(task, Task):
            return
        attributes = {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.agent.name": task.state.role,
            "rolemesh.task.id": task.id,
            "rolemesh.step": task.step,
            "rolemesh.attempt": event.attempt,
            "rolemesh.outcome": "lost",
        }
        offer = ids.offer_id(task.id, event.offer)
        span = self._start(run.head, f"invoke_agent {task.state.role}", offer, began_at, attributes)
        span.fail(event.code, event.message)
        span.end(event.at)
