"""What a result holds besides its output: notes to store, and writes and events to carry out."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from rolemesh_orchestrator.engine.commands import EmitEvent
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.errors import Code, RolemeshError
from rolemesh_protocol.messages.envelope import describe_errors
from rolemesh_protocol.messages.result import Result, readable
from rolemesh_protocol.messages.teamwork import Effects

if TYPE_CHECKING:
    from rolemesh_orchestrator.engine.nodes.base import Node
    from rolemesh_orchestrator.engine.tree import RunState

_NOTES = ("confidence", "evidence", "summary", "warnings", "effects")
_EMPTY: tuple[Any, ...] = (None, (), [])


def notes_of(result: Result[Any]) -> dict[str, Any]:
    notes = {name: value for name in _NOTES if (value := getattr(result, name)) not in _EMPTY}
    return notes | {"handoff": result.handoff.model_dump()} if result.handoff else notes


def store_result(run: RunState, result: Result[Any], **marks: Any) -> tuple[str, str | None]:
    """The digests of the output and of the notes."""
    notes = notes_of(result) | marks
    return run.values.put(result.output), run.values.put(notes) if notes else None


def check_effects(task: Node[Any], result: Result[Any]) -> None:
    if not result.effects:
        return
    try:
        effects = Effects.model_validate(result.effects)
    except ValidationError as error:
        raise RolemeshError(f"the result's effects: {describe_errors(error)}", code=Code.INVALID_OUTPUT) from None
    task.run.board.check(task, effects.writes)


def apply_effects(task: Node[Any], notes: dict[str, Any]) -> None:
    """Raises, having done nothing, if a write is refused."""
    if not notes.get("effects"):
        return
    effects, run = Effects.model_validate(notes["effects"]), task.run
    run.board.write(task, effects.writes)
    for number, event in enumerate(effects.events):
        run.record("event_emitted", path=task.path, name=readable(event.name), payload=run.values.put(event.payload))
        run.commands.append(EmitEvent(jsonvalue.fingerprint([task.state.key, number]), event))
