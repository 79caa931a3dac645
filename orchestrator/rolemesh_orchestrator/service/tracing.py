"""Spans for runs, waits for people and lost attempts.

Each is made when it ends, from stored state and with a derived id, so it need not end under the leader that began it.
"""

from typing import TYPE_CHECKING, Any

from rolemesh_orchestrator.engine.nodes.decision import Decision
from rolemesh_orchestrator.engine.nodes.task import Task
from rolemesh_orchestrator.engine.tree import RunState
from rolemesh_orchestrator.service.observers import CommittedBatch
from rolemesh_protocol import ids
from rolemesh_protocol.runs.records import RunHead, RunStatus

if TYPE_CHECKING:
    from rolemesh_broker.process.otlp import Span, Tracing

_RUN_ENDS = {f"run_{status}": status for status in RunStatus if status.ended}
_DECISIONS = {f"approval_{end}": end for end in ("approved", "rejected", "answered", "expired", "cancelled")}
_RESUMED = "!resumed"

_Event = dict[str, Any]


def _span_of(head: RunHead, run_id: str) -> str:
    return ids.span_for(head.traceparent, run_id, sampled=True)


def _above(head: RunHead) -> str | None:
    """A fork from a step has a trace of its own; one that redrives a dead letter shares its original's."""
    redriven = None if head.inheritance else head.forked_from
    if cause := ids.parent_of(head.id) or redriven or head.origin:
        return _span_of(head, cause)
    caller = ids.caller_of(head.traceparent)
    return caller and f"{caller[:-2]}01"  # The sampler may have overruled it.


class SpanRecorder:
    def __init__(self, tracing: "Tracing") -> None:
        self._tracing = tracing
        self._began: dict[str, dict[str, float]] = {}
        """For each run, by path: when this leader saw an attempt or a wait begin."""

    def term_ended(self) -> None:
        self._began.clear()

    def committed(self, batch: CommittedBatch) -> None:
        for run, events, ended in batch.runs:
            if not events or not self._tracing.samples(run.head.traceparent):
                continue
            began = self._began.setdefault(run.id, {})
            for event in events:
                kind = event["type"]
                if kind in ("attempt_started", "person_asked"):
                    began[event["path"]] = event["at"]
                elif kind == "attempt_succeeded":
                    began.pop(event["path"], None)
                elif kind == "attempt_lost":
                    self._lost(run, event, began.pop(event["path"], event["at"]))
                elif kind in _DECISIONS:
                    self._decided(run, event, began.pop(event["path"], event["at"]))
                elif kind == "run_resumed" and "forked_from" not in events[0]:
                    began[_RESUMED] = event["at"]
                elif kind in _RUN_ENDS:
                    self._ended(run, event, began.pop(_RESUMED, None))
            if ended or not began:
                del self._began[run.id]

    def _start(self, head: RunHead, name: str, id: str, at: float, attributes: dict[str, Any]) -> "Span":
        run_span = _span_of(head, head.id)
        own, parent = (run_span, _above(head)) if id == head.id else (ids.inner_span(run_span, id), run_span)
        attributes |= {"rolemesh.run.id": head.id, "gen_ai.conversation.id": head.thread}
        return self._tracing.start(name, attributes, own=own, parent=parent, at=at)

    def _ended(self, run: RunState, event: _Event, resumed_at: float | None) -> None:
        """A resumed run's span has left already, so its next stretch is one more span below that."""
        head, status = run.head, _RUN_ENDS[event["type"]]
        attributes = {
            "gen_ai.operation.name": "invoke_workflow",
            "gen_ai.workflow.name": head.workflow,
            "rolemesh.outcome": status.value,
            "rolemesh.resumed": bool(resumed_at) or None,
            "rolemesh.cost_usd": head.usage.usd,
        }
        id, at = f"{head.id} {resumed_at}" if resumed_at else head.id, resumed_at or head.submitted_at
        span = self._start(head, f"invoke_workflow {head.workflow}", id, at, attributes)
        if status is RunStatus.FAILED:
            span.fail(event.get("code", "_OTHER"), event.get("message"))
        span.end(max(at, event["at"]))

    def _decided(self, run: RunState, event: _Event, asked_at: float) -> None:
        attributes = {"rolemesh.approval.id": event["approval"], "rolemesh.outcome": _DECISIONS[event["type"]]}
        node = run.nodes.get(event["path"])
        if isinstance(node, Decision) and node.state.approval and (asked := node.approval).id == event["approval"]:
            asked_at = asked.asked_at
            attributes |= {"rolemesh.approval.kind": asked.kind, "rolemesh.step": asked.step}
        span = self._start(run.head, "wait_for_person", event["approval"], asked_at, attributes)
        span.end(max(asked_at, event["at"]))

    def _lost(self, run: RunState, event: _Event, began_at: float) -> None:
        """Its process took the span with it, and the calls that it had exported need their parent."""
        task = run.nodes.get(event["path"])
        if not isinstance(task, Task):
            return
        state = task.state
        offer = ids.offer_id(task.id, event["offer"])
        attributes = {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.agent.name": state.role,
            "rolemesh.task.id": task.id,
            "rolemesh.step": task.step,
            "rolemesh.attempt": event["attempt"],
            "rolemesh.outcome": "lost",
        }
        span = self._start(run.head, f"invoke_agent {state.role}", offer, began_at, attributes)
        span.fail(event["code"], event["message"])
        span.end(event["at"])
