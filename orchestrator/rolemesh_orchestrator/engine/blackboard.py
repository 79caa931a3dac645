"""The blackboard: a run's shared keys. Each has one owning role, and a write from an outdated reading is refused."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from rolemesh_protocol.errors import Code, RolemeshError
from rolemesh_protocol.mesh.model import BoardKey
from rolemesh_protocol.runs.states import BlackboardEntry

if TYPE_CHECKING:
    from rolemesh_orchestrator.engine.nodes.base import Node
    from rolemesh_orchestrator.engine.tree import RunState

_UNWRITTEN = BlackboardEntry(0, None, None, 0)
_PATHS_SHOWN = 50


class RunBlackboard:
    def __init__(self, run: RunState, keys: Mapping[str, BoardKey]) -> None:
        self._run, self.keys = run, keys
        self._readers: defaultdict[str, set[str]] = defaultdict(set)

    def _cell(self, key: str) -> BlackboardEntry:
        """An expired one keeps its version, and has no value."""
        cell: BlackboardEntry = (self._run.nodes[""].state.board or {}).get(key, _UNWRITTEN)
        expires = self.keys[key].expires
        expired = expires is not None and self._run.now >= cell.at + expires
        return BlackboardEntry(cell.version, None, cell.source, cell.at) if expired else cell

    def values(self) -> dict[str, Any]:
        """What expressions see."""
        cells = {key: self._cell(key) for key in self.keys}
        return {key: self._run.values.get(cell.value) for key, cell in cells.items() if cell.value}

    def visible_to(self, role: str, reads: Iterable[str]) -> list[str]:
        return [key for key, spec in self.keys.items() if spec.owner == role or key in reads]

    def note_reading(self, node: Node[Any], keys: Iterable[str]) -> None:
        """What a task has read stays as it was until its attempt is over, also across a suspension."""
        if read := {key: self._cell(key) for key in keys if key in self.keys}:
            node.state.read = (node.state.read or {}) | read
            node.touch()
            self.restore_reading(node)
            self._run.record("board_read", path=node.path, versions={key: cell.version for key, cell in read.items()})

    def restore_reading(self, node: Node[Any]) -> None:
        for key in node.state.read or ():
            self._readers[key].add(node.path)

    def briefing(self, node: Node[Any], role: str, reads: Iterable[str]) -> dict[str, Any]:
        cells = {key: (node.state.read or {}).get(key, _UNWRITTEN) for key in self.visible_to(role, reads)}
        return {
            key: {
                "version": cell.version,
                "present": cell.value is not None,
                "value": self._run.values.get(cell.value),
                "source": cell.source,
                "at": cell.at or None,
                "writable": self.keys[key].owner == role,
            }
            for key, cell in cells.items()
        }

    def check(self, task: Node[Any], writes: Iterable[str]) -> None:
        for key in writes:
            if key not in self.keys or self.keys[key].owner != task.state.role:
                raise RolemeshError(f"role {task.state.role} does not own board key {key}", code=Code.NOT_PERMITTED)
            read, now = (task.state.read or {}).get(key, _UNWRITTEN).version, self._cell(key)
            if read != now.version:
                message = f"the task read version {read} of board key {key}, and {now.source} has written {now.version}"
                raise RolemeshError(message, code=Code.STALE_WRITE)

    def write(self, task: Node[Any], writes: Mapping[str, Any]) -> None:
        """All or none."""
        self.check(task, writes)
        run, graph = self._run, self._run.nodes[""]
        for key, value in {key: run.values.put(value) for key, value in writes.items()}.items():
            old = self._cell(key)
            graph.state.board = (graph.state.board or {}) | {
                key: BlackboardEntry(old.version + 1, value, task.path, run.now)
            }
            graph.touch()
            run.record("board_written", path=task.path, key=key, version=old.version + 1)
            self._mark_outdated(key, value, task)

    def _mark_outdated(self, key: str, value: str, writer: Node[Any]) -> None:
        """Those who read another value, and the steps that took their outputs. The owner has built on it."""
        run, marked = self._run, []
        for node in filter(None, map(run.nodes.get, self._readers.pop(key, ()))):
            seen = (node.state.read or {}).get(key, _UNWRITTEN).value
            if seen is None or getattr(node.state, "role", None) == writer.state.role:
                continue
            if seen == value:
                self._readers[key].add(node.path)
            else:
                marked.append(node)
        graph: Any = run.nodes[""]
        for step in {node.step for node in marked} & graph.children.keys():
            marked += (later for later in (graph.children[step], *graph.after(step)) if later.step != writer.step)
        for node in marked:
            node.state.outdated = True
            node.touch()
        if paths := sorted({node.path for node in marked}):
            graph.forget_views()
            run.record("board_corrected", path=writer.path, key=key, outdated=paths[:_PATHS_SHOWN])
            run.warn(f"board key {key} was corrected after {paths[0]} had read it")
