"""Carry out what a result asks for besides its output: writes to the blackboard, and events."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from rolemesh_orchestrator.engine.commands import Emit
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.messages.result import readable
from rolemesh_protocol.messages.teamwork import Effects

if TYPE_CHECKING:
    from rolemesh_orchestrator.engine.nodes.base import Node


def apply(task: Node[Any], notes: dict[str, Any]) -> None:
    """Raises, having done nothing, if a write is refused."""
    if "effects" not in notes:
        return
    effects, run = Effects.model_validate(notes["effects"]), task.run
    run.board.write(task, effects.writes)
    for number, event in enumerate(effects.events):
        run.record("event_emitted", path=task.path, name=readable(event.name), payload=run.values.put(event.payload))
        run.commands.append(Emit(jsonvalue.fingerprint([task.state.key, number]), event))
