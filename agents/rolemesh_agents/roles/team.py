"""This module holds what a task shares with its team: the blackboard, a reviewer's findings, and emitted events."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from rolemesh_protocol.bounds import MAX_EVENTS
from rolemesh_protocol.conversion.declared_type import ANY_JSON
from rolemesh_protocol.errors import CallFailed, Code
from rolemesh_protocol.messages.teamwork import BlackboardValue, Briefing, Effects, EmittedEvent, Finding
from rolemesh_protocol.wording import listing


@dataclass(frozen=True)
class Revision:
    """A revision is the draft and the findings that a task gets when a reviewer has sent its output back."""

    number: int
    """The revision's number, counted from 1."""
    draft: Any
    findings: tuple[Finding, ...]


class Blackboard(Mapping[str, Any]):
    """This mapping holds the keys that the role declares, as they were when the attempt began.

    Writes take effect when the task succeeds.
    """

    def __init__(self, values: Mapping[str, BlackboardValue]) -> None:
        self._values = values
        self.writes: dict[str, Any] = {}

    def cell(self, key: str) -> BlackboardValue:
        """A key's version, source and time."""
        if key not in self._values:
            visible = listing(self._values) or "none"
            raise CallFailed(Code.NOT_PERMITTED, f"this role does not see board key {key!r:.80}. It sees: {visible}")
        return self._values[key]

    def __getitem__(self, key: str) -> Any:
        if key in self.writes:
            return ANY_JSON.plain(self.writes[key])
        if key not in self._values or not self._values[key].present:
            raise KeyError(key)
        return ANY_JSON.plain(self._values[key].value)

    def __setitem__(self, key: str, value: Any) -> None:
        if not self.cell(key).writable:
            raise CallFailed(Code.NOT_PERMITTED, f"only its owner may write board key {key}")
        self.writes[key] = ANY_JSON.plain(value)

    def __iter__(self) -> Iterator[str]:
        return (key for key, cell in self._values.items() if cell.present or key in self.writes)

    def __len__(self) -> int:
        return sum(1 for _ in self)


class Team:
    """This class holds a task's briefing, and collects the effects that its result will carry."""

    def __init__(self, briefing: Briefing) -> None:
        self.briefing = briefing
        self.board = Blackboard(briefing.board)
        self._events: list[EmittedEvent] = []

    @property
    def revision(self) -> Revision | None:
        feedback = self.briefing.feedback
        return Revision(len(feedback), self.briefing.draft, feedback[-1].findings) if feedback else None

    @property
    def owned_versions(self) -> dict[str, int]:
        """The versions of the blackboard keys that the task may write."""
        return {key: cell.version for key, cell in self.briefing.board.items() if cell.writable}

    def emit(self, name: str, payload: Any) -> None:
        if not (isinstance(name, str) and 0 < len(name) <= 100 and name.isprintable()):
            raise CallFailed(Code.INVALID_INPUT, f"{name!r:.120} cannot be an event's name. Use 1 to 100 characters")
        if len(self._events) >= MAX_EVENTS:
            raise CallFailed(Code.TOO_LARGE, f"a task may emit {MAX_EVENTS} events")
        self._events.append(EmittedEvent(name=name, payload=ANY_JSON.plain(payload)))

    def effects(self) -> dict[str, Any] | None:
        """The writes and events that the orchestrator applies with the result, or None if there are none."""
        if not (self.board.writes or self._events):
            return None
        return Effects(writes=self.board.writes, events=tuple(self._events)).model_dump()

    def write_output_fields(self, output: Any) -> dict[str, Any] | None:
        """A model role writes a key that it owns by giving an output field of that name. Returns the effects."""
        fields = output if isinstance(output, dict) else {}
        self.board.writes = {key: fields[key] for key in self.owned_versions if key in fields}
        return self.effects()
