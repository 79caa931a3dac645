"""These checks warn of designs that are valid but tend to work badly."""

import re
from collections.abc import Iterator, Mapping

from rolemesh_protocol.cron import Cron, time_zone
from rolemesh_protocol.duration import format_duration
from rolemesh_protocol.key_paths import KeyPath, Mistake, format_path
from rolemesh_protocol.mesh import graph
from rolemesh_protocol.mesh.checks.concurrent_writes import overlapping_writers
from rolemesh_protocol.mesh.checks.waits import waits_past_deadline
from rolemesh_protocol.mesh.document import MeshDocument, line_of
from rolemesh_protocol.mesh.model import Mesh, Step, Workflow

MAX_ROLES = 7
MAX_INPUT_STEPS = 3
MAX_INSTRUCTION_BYTES = 2000
TIME_FOR_A_PERSON = 3600

_EXPRESSION = re.compile(r"\{\{\s*(input|steps|board|item)\b")
_IN_A_PROMPT = re.compile(r"\{\{(?: +[a-z_]|(?:metadata|tenant|thread)\b|[a-z_]\w*\s*[.|\[])|\{%-?\s*(?:if|for|set)\b")
"""A bare {{name}} is left alone: a prompt often shows one as a placeholder that the model has to write."""


def design_warnings(document: MeshDocument, prompt_files: Mapping[str, str] = {}) -> list[str]:
    """Return the warnings in line order. Each reads like "mesh.yaml:12: what is wrong and why. What to do".

    `prompt_files` holds the text of each role's `prompt_file`.
    """
    mesh = document.mesh
    found = [*_long_instructions(mesh), *_prompt_expressions(mesh, prompt_files)]
    for name, workflow in mesh.workflows.items():
        for rule in (
            _many_roles,
            _many_input_steps,
            _timeouts_past_deadline,
            _deadline_too_short_for_people,
            waits_past_deadline,
            _pinned_expressions,
            _cron_lines_as_events,
            overlapping_writers,
        ):
            found += rule(mesh, workflow, ("workflows", name))
    found.sort(key=lambda each: line_of(document.lines, each.path))
    return list(dict.fromkeys(f"{document.locate(*each.path)}: {each.problem}. {each.fix}" for each in found))


def _long_instructions(mesh: Mesh) -> Iterator[Mistake]:
    if (size := len(mesh.instructions.encode(errors="replace"))) > MAX_INSTRUCTION_BYTES:
        problem = f"instructions are {size:,} bytes long: every model call pays for them, and they drown its own prompt"
        fix = f"Keep them within {MAX_INSTRUCTION_BYTES:,}, and move the rest to the roles that need it"
        yield Mistake(("instructions",), problem, fix)


def _prompt_expressions(mesh: Mesh, prompt_files: Mapping[str, str]) -> Iterator[Mistake]:
    texts: dict[KeyPath, str | None] = {("roles", name, "prompt"): role.prompt for name, role in mesh.roles.items()}
    texts |= {("roles", name, "prompt_file"): text for name, text in prompt_files.items()}
    for at, text in (texts | {("instructions",): mesh.instructions}).items():
        if text and (_EXPRESSION.search(text) or _IN_A_PROMPT.search(text)):
            problem = f"{format_path(at)} looks like an expression: it reaches the model as written, braces and all"
            yield Mistake(at, problem, "Put what varies in the role's prompt_suffix, or in the step's input")


def _cron_lines_as_events(mesh: Mesh, workflow: Workflow, path: KeyPath) -> Iterator[Mistake]:
    for trigger in workflow.event_triggers:
        try:
            Cron(trigger.event, time_zone("UTC"))
        except ValueError:
            continue
        problem = f"the trigger {trigger.event!r} names an event, so it starts no run at those times"
        yield Mistake((*path, "triggers"), problem, f'For a schedule, write {{cron: "{trigger.event}"}}')


def _many_roles(mesh: Mesh, workflow: Workflow, path: KeyPath) -> Iterator[Mistake]:
    roles = {role for step in workflow.steps.values() for role in graph.forward_roles(step)}
    if len(roles) > MAX_ROLES:
        problem = f"workflow {path[-1]!r} has {len(roles)} roles: each hand-over loses context, and errors compound"
        yield Mistake(path, problem, f"Combine roles, or split it into workflows of at most {MAX_ROLES}")


def _many_input_steps(mesh: Mesh, workflow: Workflow, path: KeyPath) -> Iterator[Mistake]:
    """Warn of a step that reads many others.

    `needs` passes no data, and a `value` step is the fix, so neither counts.
    """
    for name, step in workflow.steps.items():
        sources = graph.dependencies(Step(input=step.input, for_each=step.for_each), name)
        if len(sources) > MAX_INPUT_STEPS and not step.has("value"):
            problem = f"step {name!r} is fed by {len(sources)} steps: it must reconcile them all, and misses details"
            fix = "Join them first in a `value` step with `merge`, or pass on less"
            yield Mistake((*path, "steps", name), problem, fix)


def _written_timeout(mesh: Mesh, step: Step) -> float:
    """Return the longest time that one attempt at the step may take. Default timeouts do not count."""
    roles = [mesh.roles[role] for at, role in graph.named_roles(step) if at[0] not in ("undo", "on_error")]
    times = [step.timeout] if step.timeout else [role.timeout for role in roles if role.has("timeout")]
    if step.debate and step.debate.has("time"):
        times.append(step.debate.time)
    return max(times, default=0)


def _timeouts_past_deadline(mesh: Mesh, workflow: Workflow, path: KeyPath) -> Iterator[Mistake]:
    if workflow.deadline is None:
        return
    for name, start, end in graph.step_times(workflow, lambda step: _written_timeout(mesh, step)):
        if start <= workflow.deadline < end:
            problem = (
                f"timeouts allow {format_duration(end)} up to the end of step {name!r}, and the deadline is "
                f"{format_duration(workflow.deadline)}: a slow task ends the run before a retry or on_error can help"
            )
            yield Mistake((*path, "steps", name, "timeout"), problem, "Shorten the timeouts, or extend the deadline")


def _waits_for_people(mesh: Mesh, step: Step) -> Iterator[tuple[str, float | None]]:
    """Yield each thing that the step may need from a person, and the seconds after which that request expires."""
    if step.human:
        yield "an answer", step.human.expires
    if step.on_error == "human":
        yield "a decision on its failure", None
    for name in sorted(graph.with_called_roles(mesh, graph.forward_roles(step))):
        role = mesh.roles[name]
        if any(guard.action == "human" for guard in role.guards.all):
            yield f"a decision on what a guard of {name!r} finds", None
        tools = {tool: mesh.tools[tool] for tool in role.tools if tool in mesh.tools}
        tools |= {tool: settings.as_tool(role.timeout) for tool, settings in role.agent_tools.items()}
        for tool, spec in tools.items():
            if (rule := spec.approval_rule).when is not False:
                yield f"approval of {tool!r}", rule.expires


def _deadline_too_short_for_people(mesh: Mesh, workflow: Workflow, path: KeyPath) -> Iterator[Mistake]:
    deadline = workflow.deadline
    if deadline is None or deadline >= TIME_FOR_A_PERSON:
        return
    for name, step in workflow.steps.items():
        children = sorted(graph.with_child_workflows(mesh, step.workflow))
        steps = [step, *(inner for child in children for inner in mesh.workflows[child].steps.values())]
        waits = (wait for each in steps for wait in _waits_for_people(mesh, each))
        if what := next((what for what, expires in waits if expires is None or expires >= deadline), None):
            problem = (
                f"step {name!r} may wait for a person ({what}), and the deadline is {format_duration(deadline)}: "
                "it keeps running meanwhile, so the run may fail before anyone has looked"
            )
            fix = f"Allow at least {format_duration(TIME_FOR_A_PERSON)}, or let the request expire before the deadline"
            yield Mistake((*path, "deadline"), problem, fix)
            return


def _pinned_expressions(mesh: Mesh, workflow: Workflow, path: KeyPath) -> Iterator[Mistake]:
    for index, text in enumerate(workflow.pinned):
        if _EXPRESSION.search(text):
            at = (*path, "pinned", index)
            problem = (
                f"{format_path(at)} looks like an expression: pinned text reaches tasks as written, braces and all"
            )
            yield Mistake(at, problem, "Put what varies in a step's input")
