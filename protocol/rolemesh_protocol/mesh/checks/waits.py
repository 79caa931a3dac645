"""These checks cover the steps that wait or repeat, and a workflow's signals."""

import time
from collections.abc import Iterator
from contextlib import suppress

from rolemesh_protocol.duration import format_duration, parse_duration, wake_time
from rolemesh_protocol.errors import InvalidInput
from rolemesh_protocol.key_paths import KeyPath, Mistake, format_path
from rolemesh_protocol.mesh.checks.common import check_inline_schema
from rolemesh_protocol.mesh.checks.expressions import ExpressionScope, check_one_expression, check_template
from rolemesh_protocol.mesh.graph import step_times
from rolemesh_protocol.mesh.model import Mesh, Step, Workflow
from rolemesh_protocol.signals import check_signal_name


def check_signals(workflow: Workflow, path: KeyPath) -> Iterator[Mistake]:
    for name, schema in workflow.signals.items():
        yield from _check_signal_name(name, (*path, name))
        yield from check_inline_schema(schema, (*path, name))


def check_sleep(step: Step, path: KeyPath, scope: ExpressionScope) -> Iterator[Mistake]:
    yield from check_template(step.sleep, path, scope)
    if isinstance(step.sleep, str) and "{{" not in step.sleep:
        try:
            wake_time(step.sleep, time.time())
        except ValueError as error:
            yield _mistake(path, error)


def check_wait_for(step: Step, path: KeyPath, scope: ExpressionScope) -> Iterator[Mistake]:
    if wait := step.wait_for:
        yield from check_template(wait.signal, (*path, "signal"), scope)
        yield from check_inline_schema(wait.output, (*path, "output"))
        if "{{" not in wait.signal:
            yield from _check_signal_name(wait.signal, (*path, "signal"))


def check_repeat(step: Step, path: KeyPath, scope: ExpressionScope) -> Iterator[Mistake]:
    if repeat := step.repeat:
        yield from check_one_expression(repeat.until, (*path, "until"), scope.plus("output"), "{{ output.done }}")


def _check_signal_name(name: str, path: KeyPath) -> Iterator[Mistake]:
    try:
        check_signal_name(name)
    except InvalidInput as error:
        yield _mistake(path, error)


def _mistake(path: KeyPath, error: Exception) -> Mistake:
    problem, _, fix = str(error).rpartition(". ")
    return Mistake(path, f"{format_path(path)}: {problem or fix}", fix if problem else "Shorten it")


def waits_past_deadline(mesh: Mesh, workflow: Workflow, path: KeyPath) -> Iterator[Mistake]:
    """Warn of the first step on each path whose waiting, with that of the steps before it, outlasts the deadline."""
    if workflow.deadline is None:
        return
    for name, start, end in step_times(workflow, lambda step: _longest_wait(mesh, step, (str(path[-1]),))):
        if start < workflow.deadline <= end:
            problem = (
                f"the run may wait for {format_duration(end)} up to the end of step {name!r}, and the deadline "
                f"is {format_duration(workflow.deadline)}: it keeps running meanwhile, and ends the run first"
            )
            yield Mistake((*path, "steps", name), problem, "Extend or remove the deadline, or shorten the waits")


def _longest_wait(mesh: Mesh, step: Step, above: tuple[str, ...]) -> float:
    """The seconds for which the step is written to wait. What an expression gives cannot be known."""
    seconds = (step.wait_for.expires or 0) if step.wait_for else 0
    with suppress(ValueError):
        seconds += parse_duration(step.sleep or 0)
    if step.workflow in mesh.workflows and step.workflow not in above and len(above) < 3:
        inner = mesh.workflows[step.workflow].steps.values()
        seconds += max(_longest_wait(mesh, each, (*above, step.workflow)) for each in inner)
    if repeat := step.repeat:
        return seconds * repeat.max + (repeat.every or 0) * (repeat.max - 1)
    return seconds
