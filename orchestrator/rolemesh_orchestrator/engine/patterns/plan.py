"""In a `plan`, a planner proposes a graph of tasks, which is checked and then run.

A plan is data that a model wrote, so no expression in it is ever evaluated.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from graphlib import CycleError, TopologicalSorter
from typing import Any

from rolemesh_orchestrator.engine.nodes.graph import Graph, graph_steps
from rolemesh_orchestrator.engine.nodes.suspension import SuspendableTask
from rolemesh_orchestrator.engine.patterns.base import Pattern, PatternSpec, TaskRequest, expecting
from rolemesh_orchestrator.engine.tasks.results import apply_effects
from rolemesh_orchestrator.engine.tree import Node, Scope
from rolemesh_protocol.errors import Code, ExpressionError, RolemeshError
from rolemesh_protocol.mesh.model import PlanRule
from rolemesh_protocol.messages.result import readable
from rolemesh_protocol.messages.teamwork import Plan, PlanStep
from rolemesh_protocol.runs import history
from rolemesh_protocol.runs.states import NodeState

_RUN = "run"
_FROM = "$from"
_INPUT = "input"
_ID = re.compile(r"\w{1,64}")


def _references(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict) and _FROM in value:
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _references(inner)


def _needs(step: PlanStep) -> frozenset[str]:
    return frozenset([*step.needs, *(str(reference[_FROM]) for reference in _references(step.input))]) - {_INPUT}


def faults(plan: Plan, rule: PlanRule) -> list[str]:
    """Why the plan cannot be run, in words for the planner."""
    if not 0 < len(plan.steps) <= rule.max_steps:
        return [f"the plan has {len(plan.steps)} steps, and must have from 1 to {rule.max_steps}"]
    found = []
    known = [step.id for step in plan.steps]
    for index, step in enumerate(plan.steps):
        name = f"step {step.id!r:.70}"
        if not _ID.fullmatch(step.id) or step.id == _INPUT or step.id in known[:index]:
            found.append(f'{name} needs an id of its own, of letters, digits and underscores, other than "input"')
        if step.role not in rule.allow:
            found.append(f"{name} uses role {step.role!r:.70}, and only {', '.join(rule.allow)} are allowed")
        found += (f"{name} refers to {need!r:.70}, which is no step" for need in sorted(_needs(step) - {*known}))
        for reference in _references(step.input):
            if reference.keys() - {_FROM, "path"} or not all(isinstance(part, str) for part in reference.values()):
                found.append(f'{name} has a reference that is not {{"$from": ID}} or {{"$from": ID, "path": "a.b"}}')
    try:
        TopologicalSorter({step.id: _needs(step) for step in plan.steps}).prepare()
    except CycleError as cycle:
        found.append(f"these steps wait for one another: {' -> '.join(cycle.args[1]):.300}")
    return found[:20]


@dataclass(frozen=True)
class _PlanValue:
    """A value from a plan. Rendering it only fills in its `$from` references."""

    value: Any
    steps: frozenset[str] = frozenset()

    def render(self, scope: Mapping[str, Any]) -> Any:
        return self._fill(self.value, scope)

    def _fill(self, value: Any, scope: Mapping[str, Any]) -> Any:
        if isinstance(value, list):
            return [self._fill(inner, scope) for inner in value]
        if not isinstance(value, dict):
            return value
        if _FROM not in value:
            return {key: self._fill(inner, scope) for key, inner in value.items()}
        found = scope["input"] if value[_FROM] == _INPUT else scope["steps"][value[_FROM]]["output"]
        for part in filter(None, value.get("path", "").split(".")):
            try:
                found = found[int(part) if isinstance(found, list) else part]
            except (LookupError, TypeError, ValueError):
                raise ExpressionError(
                    f"the plan reads {value['path']!r:.200} of {value[_FROM]}, which lacks it"
                ) from None
        return found


class PlanPattern(Pattern):
    """The node for a `plan`. Its children are the planner's tasks, and then the graph of the accepted plan."""

    def __init__(self, spec: PatternSpec, rule: PlanRule, descriptions: Mapping[str, str]) -> None:
        super().__init__("plan", spec)
        self._rule = rule
        self._descriptions = descriptions

    def rebuild(self, key: str, stored: NodeState) -> Node[Any]:
        return self._graph() if key == _RUN else super().rebuild(key, stored)

    def scope_of(self, key: str) -> Scope:
        return {"input": self.input}

    def _graph(self) -> Graph:
        plan = Plan.model_validate(self.run.values.get(self.state.plan))
        builds = {
            step.id: partial(SuspendableTask, replace(self._spec.role(step.role), input=_PlanValue(step.input)))
            for step in plan.steps
        }
        outputs = _PlanValue({step.id: {_FROM: step.id} for step in plan.steps}, frozenset(builds))
        return Graph(graph_steps(builds, {step.id: _needs(step) for step in plan.steps}), outputs)

    def undo_targets(self) -> list[Node[Any]]:
        """The step's `undo` takes the whole plan's output, so it cannot reverse a plan that ran only in part."""
        graph = self.children.get(_RUN)
        if graph and not self.succeeded and (done := graph.undo_targets()):
            names = ", ".join(task.key for task in done)
            self.run.warn(readable(f"the plan of {self.path} ran only in part, so these were not undone: {names}"))
        return super().undo_targets()

    def decide(self) -> None:
        if _RUN not in self.children:
            planner, plan = self._valid_plan()
            if self.state.halt:
                self.end_halted()
                return
            self.state.plan = self.run.values.put(plan.model_dump())
            apply_effects(planner, self.run.values.get(planner.state.notes) or {})
            self.run.record(history.PlanAccepted(self.path, self.state.plan))
            self.add(_RUN, self._graph())
        done = self.run_children([_RUN])[_RUN]
        self.succeed(done.state.output, self.run.values.put({"plan": self.run.values.get(self.state.plan)}))

    def _valid_plan(self) -> tuple[Node[Any], Plan]:
        rule = self._rule
        roles = [{"name": name, "description": self._descriptions[name]} for name in rule.allow]
        given = {"input": self.input, "roles": roles, "max_steps": rule.max_steps, "rejected": None}
        briefing = expecting(Plan) | {"roles": rule.allow}
        for round in range(1, rule.replans + 2):
            planner = self.ask_one(f"plan{round}", TaskRequest(rule.role, given, briefing))
            plan = self.read(planner, Plan)
            if not (reasons := faults(plan, rule)):
                return planner, plan
            given = given | {"rejected": {"plan": plan.model_dump(), "reasons": reasons}}
        message = f"{rule.role} gave no valid plan in {rule.replans + 1} tries: {'; '.join(reasons)}"
        raise RolemeshError(message, code=Code.INVALID_PLAN)
