"""Turn a pinned definition into recipes for nodes. Modifiers nest: `when`, `for_each`, `on_error`, the leaf."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from rolemesh_orchestrator.engine.nodes.base import Build
from rolemesh_orchestrator.engine.nodes.child import Child, ChildSpec
from rolemesh_orchestrator.engine.nodes.decision import Decision, HumanSpec
from rolemesh_orchestrator.engine.nodes.fanout import Map, MapSpec
from rolemesh_orchestrator.engine.nodes.graph import GraphStep, graph_steps
from rolemesh_orchestrator.engine.nodes.recover import Recover, Stale, ask_about_failure
from rolemesh_orchestrator.engine.nodes.suspension import Suspendable
from rolemesh_orchestrator.engine.nodes.value import Value
from rolemesh_orchestrator.engine.patterns.base import Cast
from rolemesh_orchestrator.engine.patterns.debate import Debated
from rolemesh_orchestrator.engine.patterns.plan import Planned
from rolemesh_orchestrator.engine.patterns.review import Reviewed
from rolemesh_orchestrator.engine.patterns.vote import Voted
from rolemesh_orchestrator.engine.taskspec import TaskSpec
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.errors import Code, RolemeshError
from rolemesh_protocol.expressions import Template
from rolemesh_protocol.mesh.definition import Definition
from rolemesh_protocol.mesh.graph import board_keys, dependencies, vote_key
from rolemesh_protocol.mesh.inputs import input_checker
from rolemesh_protocol.mesh.model import Step, UseRole, UseValue, Workflow
from rolemesh_protocol.mesh.needs import Needs


@dataclass(frozen=True)
class WorkflowPlan:
    steps: dict[str, GraphStep]
    output: Template | None
    undo: dict[str, TaskSpec]
    spec: Workflow
    check_input: Callable[[Any], None] | None


class Plan:
    """One definition, shared by all the runs that are pinned to it."""

    def __init__(self, encoded: bytes) -> None:
        self.encoded = encoded
        self.digest = jsonvalue.digest(encoded)
        self.definition = Definition.decode(encoded)
        self._compiled: dict[str, WorkflowPlan] = {}

    def workflow(self, name: str) -> WorkflowPlan:
        if name not in self._compiled:
            workflows = self.definition.workflows
            if name not in workflows:
                message = f"the mesh has no workflow {name!r}. It has: {', '.join(workflows) or 'none'}"
                raise RolemeshError(message, code=Code.UNKNOWN_WORKFLOW)
            self._compiled[name] = self._workflow(workflows[name])
        return self._compiled[name]

    def _workflow(self, workflow: Workflow) -> WorkflowPlan:
        needs = {name: dependencies(step, name) for name, step in workflow.steps.items()}
        steps = graph_steps({name: self._step(step) for name, step in workflow.steps.items()}, needs)
        for name, step in workflow.steps.items():
            when = None if step.when is True else Template(step.when)
            steps[name] = replace(steps[name], when=when, run_if=step.run_if, reads=board_keys(step, workflow))
        undo = {
            name: replace(self._role(step.undo.role, Template(step.undo.input)), undoes=name)
            for name, step in workflow.steps.items()
            if step.undo
        }
        return WorkflowPlan(
            steps,
            Template(workflow.output) if workflow.has("output") else None,
            undo,
            workflow,
            input_checker(workflow.input) if workflow.input else None,
        )

    def _step(self, step: Step) -> Build:
        default = "{{ input }}" if step.for_each is None else "{{ item }}"
        given = Template(step.input if step.has("input") else default)
        build = self._leaf(step, given)
        if step.on_error != "fail":
            build = partial(Recover, build, self._fallback(step, given))
        if step.for_each is not None:
            spec = MapSpec(Template(step.for_each), build, step.max_parallel, step.batch_size, step.max_failures)
            build = partial(Map, spec)
        return build

    def _leaf(self, step: Step, given: Template) -> Build:
        if step.workflow:
            return partial(Child, ChildSpec(step.workflow, given))
        if human := step.human:
            return partial(Decision, HumanSpec(Template(human.question), given, human.output, human.expires).ask)
        cast = Cast(given, partial(self._overridden, step, given))
        if step.vote:
            return partial(Voted, cast, step.vote, vote_key(step.vote), step.min_confidence)
        if step.debate:
            return partial(Debated, cast, step.debate)
        if step.plan:
            descriptions = {name: self.definition.roles[name].description for name in step.plan.allow}
            return partial(Planned, cast, step.plan, descriptions)
        if not step.roles:
            return partial(Value, Template(step.value))
        own = {"cache": step.cache, "keep_stale": step.on_error == "cached", "undoable": step.undo is not None}
        specs = [self._overridden(step, given, role, **own) for role in step.roles]
        specs = [replace(spec, min_confidence=step.min_confidence or spec.min_confidence) for spec in specs]
        spec = replace(specs[0], choices=tuple(specs)) if len(specs) > 1 else specs[0]
        return partial(Reviewed, cast, spec, step.review) if step.review else partial(Suspendable, spec)

    def _overridden(self, step: Step, given: Template, role: str, **changes: Any) -> TaskSpec:
        spec = self._role(role, given)
        return replace(
            spec,
            timeout=step.timeout or spec.timeout,
            queue_timeout=step.queue_timeout or spec.queue_timeout,
            retries=spec.retries if step.retries is None else step.retries,
            **changes,
        )

    def _fallback(self, step: Step, given: Template) -> Build | None:
        match step.on_error:
            case UseValue(use=value):
                return partial(Value, Template(value))
            case UseRole(role=role):
                return partial(Suspendable, replace(self._role(role, given), undoable=step.undo is not None))
            case "cached":
                return Stale
            case "human":
                return partial(Decision, ask_about_failure)
            case _:
                return None

    def _role(self, name: str, given: Template) -> TaskSpec:
        role = self.definition.roles[name]
        allowed = {*role.delegates, *role.guard_roles}
        return TaskSpec(
            name,
            given,
            role.timeout,
            role.queue_timeout,
            role.retries,
            role.backoff,
            Needs(role),
            role.min_confidence,
            cache(lambda other: self._role(other, Template(None)) if other in allowed else None),
            role.max_depth,
            role.reads,
        )
