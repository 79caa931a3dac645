"""Counts of committed events. A label's value is a name from mesh.yaml, a word of ours, or `(other)`."""

from collections.abc import Container
from typing import Any

from rolemesh_broker.process.metrics import Metrics
from rolemesh_orchestrator.engine.tree import RunState
from rolemesh_orchestrator.service.observers import CommittedBatch
from rolemesh_protocol.errors import Code
from rolemesh_protocol.mesh.model import Mesh
from rolemesh_protocol.runs.records import RunStatus
from rolemesh_protocol.runs.states import TaskState

OTHER = "(other)"
REPORTED = "(reported)"
"""In place of a model, for what a handler says it has used."""

_CODES = frozenset(Code)
_USUAL_CODES = (
    *(Code.INVALID_INPUT, Code.INVALID_OUTPUT, Code.EXPRESSION_ERROR, Code.HANDLER_ERROR, Code.TIMEOUT),
    *(Code.QUEUE_TIMEOUT, Code.DEADLINE_EXCEEDED, Code.WORKER_LOST, Code.BUDGET_EXCEEDED, Code.PROVIDER_ERROR),
)
_RUN_ENDS = {f"run_{status}": status.value for status in RunStatus if status.ended}
_OUTCOMES = ("succeeded", "failed", "lost", "stopped", "suspended", "handed_back")
_ATTEMPT_ENDS = {f"attempt_{outcome}": outcome for outcome in _OUTCOMES}
_BEFORE_A_RETRY = ("attempt_failed", "attempt_lost")

_Event = dict[str, Any]
_Marks = dict[str, tuple[str, str, float]]
"""For each open task of a run, by path: its role, and the type and time of its last event."""


def _among(name: str | None, known: Container[str]) -> str:
    return name if name is not None and name in known else OTHER


class EventCounters:
    def __init__(self, mesh: Mesh, metrics: Metrics) -> None:
        self._mesh = mesh
        self._marks: dict[str, _Marks] = {}
        self._limits = {name: {use.name for use in role.limit_uses} for name, role in mesh.roles.items()}
        counter, histogram, self._limit_requests = metrics.counter, metrics.histogram, metrics.limit_requests
        self._submitted = counter("runs_submitted", "Runs taken up, without child runs.", "workflow")
        self._runs = counter("runs", "Runs that have ended, without child runs.", "workflow", "status")
        self._children = counter("child_runs", "Child runs that have ended.", "workflow", "status")
        self._run_failures = counter("run_failures", "Why runs have failed.", "workflow", "code")
        self._run_seconds = histogram("run_duration_seconds", "From submission to the end.", "workflow")
        self._tasks = counter("tasks", "Tasks that have become ready.", "role")
        self._wait_seconds = histogram("task_wait_seconds", "From ready to the first attempt.", "role")
        self._attempts = counter("attempts", "Attempts that have ended or stepped aside.", "role", "outcome")
        self._attempt_seconds = histogram("attempt_duration_seconds", "From the claim to the answer.", "role")
        self._errors = counter("attempt_errors", "Why attempts have failed or were lost.", "role", "code")
        self._retries = counter("retries", "Attempts that follow a failed or lost one.", "role")
        self._cache_hits = counter("cache_hits", "Tasks answered from the cache.", "role")
        self._delegations = counter("delegations", "Tasks that one role gave another.", "role", "delegate")
        self._reviews = counter("reviews", "Reviews that have ended.", "role", "outcome")
        self._revisions = counter("revisions", "Revisions that reviews have asked for.", "role")
        self._letters = counter("dead_letters", "Dead letters filed.", "role", "kind")
        self._calls = counter("model_calls", "Model calls that were charged.", "role", "model")
        self._call_seconds = histogram("model_call_duration_seconds", "The provider's time to answer.", "model")
        self._tokens = counter("tokens", "Tokens used.", "role", "model", "direction")
        self._usd = counter("cost_usd", "Money spent, where a price is known.", "role", "model")
        self._start_at_zero()

    def _start_at_zero(self) -> None:
        """Prometheus sees no increase in a series that first appears at one."""
        for workflow in (*self._mesh.workflows, OTHER):
            self._submitted(workflow)
            self._run_seconds(workflow)
            for status in _RUN_ENDS.values():
                self._runs(workflow, status)
            for code in _USUAL_CODES:
                self._run_failures(workflow, code.value)
        for limit in self._mesh.limits:
            self._limit_requests(limit)
        self._letters("", "message")
        for name, role in self._mesh.roles.items():
            for metric in (self._tasks, self._retries, self._cache_hits, self._revisions):
                metric(name)
            self._wait_seconds(name)
            self._attempt_seconds(name)
            for code in _USUAL_CODES:
                self._errors(name, code.value)
            self._letters(name, "task")
            for outcome in _OUTCOMES:
                self._attempts(name, outcome)
            for delegate in role.delegates:
                self._delegations(name, delegate)
            for model in self._mesh.models:
                self._calls(name, model)
            for model in (*self._mesh.models, REPORTED):
                self._spend(name, model, 0, 0, 0)

    def term_ended(self) -> None:
        self._marks.clear()

    def committed(self, batch: CommittedBatch) -> None:
        for run, events, ended in batch.runs:
            marks = self._marks.setdefault(run.id, {})
            for event in events:
                self._count(run, event, marks)
            if ended or not marks:
                del self._marks[run.id]
        for letter in batch.letters:
            self._letters(_among(letter.role, self._mesh.roles) if letter.role else "", letter.kind).inc()
        for role, usage in batch.reported:
            self._spend(_among(role, self._mesh.roles), REPORTED, usage.input_tokens, usage.output_tokens, usage.usd)

    def _count(self, run: RunState, event: _Event, marks: _Marks) -> None:
        kind = event["type"]
        if kind == "task_ready":
            self._task_ready(run, event, marks)
        elif kind == "attempt_started":
            self._attempt_started(run, event, marks)
        elif kind in _ATTEMPT_ENDS:
            self._attempt_ended(run, event, marks)
        elif kind in _RUN_ENDS:
            self._run_ended(run, event)
        elif kind == "run_submitted" and not run.head.depth:
            self._submitted(_among(run.head.workflow, self._mesh.workflows)).inc()
        elif kind == "cache_hit":
            self._cache_hits(self._mark(run, event, marks)[0]).inc()
            marks.pop(event["path"], None)
        elif kind == "model_call":
            role, model = self._mark(run, event, marks)[0], _among(event["model"], self._mesh.models)
            self._calls(role, model).inc()
            self._spend(role, model, event["input_tokens"], event["output_tokens"], event["usd"])
            if event["seconds"] is not None:
                self._call_seconds(model).observe(event["seconds"])
        elif kind == "review_ended":
            role = _among(event["role"], self._mesh.roles)
            self._reviews(role, "passed" if event["passed"] else "failed").inc()
            self._revisions(role).inc(event["revisions"])

    def _mark(self, run: RunState, event: _Event, marks: _Marks) -> tuple[str, str, float]:
        """Of a task that began under another leader, only the role is known."""
        if mark := marks.get(event["path"]):
            return mark
        node = run.nodes.get(event["path"])
        role = node.state.role if node and isinstance(node.state, TaskState) else None
        return _among(role, self._mesh.roles), "", 0

    def _task_ready(self, run: RunState, event: _Event, marks: _Marks) -> None:
        role, node = _among(event["role"], self._mesh.roles), run.nodes.get(event["path"])
        marks[event["path"]] = role, "task_ready", event["at"]
        self._tasks(role).inc()
        if node and node.parent and isinstance(asker := node.parent.state, TaskState):
            self._delegations(_among(asker.role, self._mesh.roles), role).inc()

    def _attempt_started(self, run: RunState, event: _Event, marks: _Marks) -> None:
        role, last, at = self._mark(run, event, marks)
        marks[event["path"]] = role, "attempt_started", event["at"]
        if last == "task_ready":
            self._wait_seconds(role).observe(max(0, event["at"] - at))
        elif last in _BEFORE_A_RETRY or (not last and event["attempt"] > 1):
            self._retries(role).inc()
        for limit in self._limits.get(role, ()):
            self._limit_requests(limit).inc()

    def _attempt_ended(self, run: RunState, event: _Event, marks: _Marks) -> None:
        kind, (role, last, at) = event["type"], self._mark(run, event, marks)
        self._attempts(role, _ATTEMPT_ENDS[kind]).inc()
        if last == "attempt_started":
            self._attempt_seconds(role).observe(max(0, event["at"] - at))
        if kind in _BEFORE_A_RETRY:
            self._errors(role, _among(event["code"], _CODES)).inc()
        if kind == "attempt_succeeded":
            marks.pop(event["path"], None)
        else:
            marks[event["path"]] = role, kind, event["at"]

    def _run_ended(self, run: RunState, event: _Event) -> None:
        head, status = run.head, _RUN_ENDS[event["type"]]
        workflow = _among(head.workflow, self._mesh.workflows)
        if head.depth:
            self._children(workflow, status).inc()
            return
        self._runs(workflow, status).inc()
        self._run_seconds(workflow).observe(max(0, event["at"] - head.submitted_at))
        if status == RunStatus.FAILED:
            self._run_failures(workflow, _among(event.get("code"), _CODES)).inc()

    def _spend(self, role: str, model: str, input_tokens: int, output_tokens: int, usd: float | None) -> None:
        self._tokens(role, model, "input").inc(input_tokens)
        self._tokens(role, model, "output").inc(output_tokens)
        self._usd(role, model).inc(usd or 0)
