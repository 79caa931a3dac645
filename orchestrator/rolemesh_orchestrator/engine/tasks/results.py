"""A result holds more than its output: notes to store, and effects (blackboard writes and events) to apply."""

from typing import Any

from pydantic import ValidationError

from rolemesh_orchestrator.engine import blackboard
from rolemesh_orchestrator.engine.commands import EmitEvent
from rolemesh_orchestrator.engine.tree import Node, RunState
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.errors import Code, RolemeshError
from rolemesh_protocol.messages.envelope import describe_errors
from rolemesh_protocol.messages.result import Result, readable
from rolemesh_protocol.messages.teamwork import Effects
from rolemesh_protocol.runs import history

_NOTES = ("confidence", "evidence", "summary", "warnings", "effects")
_EMPTY: tuple[Any, ...] = (None, (), [])


def notes_of(result: Result[Any]) -> dict[str, Any]:
    """The fields of a result other than its output, without the empty ones."""
    notes = {name: value for name in _NOTES if (value := getattr(result, name)) not in _EMPTY}
    return notes | {"handoff": result.handoff.model_dump()} if result.handoff else notes


def store_result(run: RunState, result: Result[Any], **more_notes: Any) -> tuple[str, str | None]:
    """Add the result to the run's values, and return the digests of its output and its notes."""
    notes = notes_of(result) | more_notes
    return run.values.put(result.output), run.values.put(notes) if notes else None


def check_effects(task: Node[Any], result: Result[Any]) -> None:
    """Raise if the result's effects are malformed, or if one of its writes would be refused."""
    if not result.effects:
        return
    try:
        effects = Effects.model_validate(result.effects)
    except ValidationError as error:
        raise RolemeshError(f"the result's effects: {describe_errors(error)}", code=Code.INVALID_OUTPUT) from None
    blackboard.check_writes(task, effects.writes)


def apply_effects(task: Node[Any], notes: dict[str, Any]) -> None:
    """Write to the blackboard, and emit the events. Raises, having done nothing, if a write is refused."""
    if not notes.get("effects"):
        return
    run = task.run
    effects = Effects.model_validate(notes["effects"])
    blackboard.write(task, effects.writes)
    for number, event in enumerate(effects.events):
        run.record(history.EventEmitted(task.path, readable(event.name), run.values.put(event.payload)))
        run.commands.append(EmitEvent(jsonvalue.fingerprint([task.state.key, number]), event))
