"""The blackboard holds a run's shared keys. Each key has one owning role, and a write from an outdated read fails."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from rolemesh_orchestrator.engine.tree import Node, RunState
from rolemesh_protocol.errors import Code, RolemeshError
from rolemesh_protocol.runs import history
from rolemesh_protocol.runs.states import BlackboardEntry

_UNWRITTEN = BlackboardEntry(0, None, None, 0)
_PATHS_SHOWN = 50


def _current(run: RunState, key: str) -> BlackboardEntry:
    """The key's entry. An expired entry keeps its version, and has no value."""
    entry = (run.root.state.board or {}).get(key, _UNWRITTEN)
    expires = run.board_keys[key].expires
    expired = expires is not None and run.now >= entry.at + expires
    return replace(entry, value=None) if expired else entry


def _as_read_by(node: Node[Any], key: str) -> BlackboardEntry:
    entries: dict[str, BlackboardEntry] = node.state.read or {}
    return entries.get(key, _UNWRITTEN)


def values(run: RunState) -> dict[str, Any]:
    """What expressions see as `board`."""
    return {key: run.values.get(digest) for key in run.board_keys if (digest := _current(run, key).value)}


def visible_keys(run: RunState, role: str, reads: Iterable[str]) -> list[str]:
    """The keys that the role owns or lists in its `reads`."""
    return [key for key, spec in run.board_keys.items() if spec.owner == role or key in reads]


def read(node: Node[Any], keys: Iterable[str]) -> None:
    """Store a snapshot of these keys in the node. A task keeps it for the whole attempt, also across a suspension."""
    run = node.run
    if entries := {key: _current(run, key) for key in keys if key in run.board_keys}:
        node.state.read = (node.state.read or {}) | entries
        node.mark_changed()
        for key in node.state.read:
            run.board_readers[key].add(node.path)
        run.record(history.BoardRead(node.path, {key: entry.version for key, entry in entries.items()}))


def briefing(task: Node[Any], reads: Iterable[str]) -> dict[str, Any]:
    """The task's snapshot, in the form in which its envelope carries it."""
    run = task.run
    entries = {key: _as_read_by(task, key) for key in visible_keys(run, task.state.role, reads)}
    return {
        key: {
            "version": entry.version,
            "present": entry.value is not None,
            "value": run.values.get(entry.value),
            "source": entry.source,
            "at": entry.at or None,
            "writable": run.board_keys[key].owner == task.state.role,
        }
        for key, entry in entries.items()
    }


def check_writes(task: Node[Any], keys: Iterable[str]) -> None:
    """Raise unless the task's role owns each key, and the task has read its current version."""
    for key in keys:
        if key not in task.run.board_keys or task.run.board_keys[key].owner != task.state.role:
            raise RolemeshError(f"role {task.state.role} does not own board key {key}", code=Code.NOT_PERMITTED)
        seen = _as_read_by(task, key).version
        now = _current(task.run, key)
        if seen != now.version:
            message = f"the task read version {seen} of board key {key}, and {now.source} has written {now.version}"
            raise RolemeshError(message, code=Code.STALE_WRITE)


def write(task: Node[Any], writes: Mapping[str, Any]) -> None:
    """Write all of these keys, or raise and write none."""
    check_writes(task, writes)
    run = task.run
    digests = {key: run.values.put(value) for key, value in writes.items()}
    for key, digest in digests.items():
        entry = BlackboardEntry(_current(run, key).version + 1, digest, task.path, run.now)
        run.root.state.board = (run.root.state.board or {}) | {key: entry}
        run.root.mark_changed()
        run.record(history.BoardWritten(task.path, key, entry.version))
        _mark_outdated(task, key, digest)


def _mark_outdated(writer: Node[Any], key: str, digest: str) -> None:
    """Mark the nodes that read another value of the key, and the steps that depend on them.

    The owner's own tasks are not marked, because the new value builds on what they read.
    """
    run = writer.run
    outdated = []
    for reader in filter(None, map(run.nodes.get, run.board_readers.pop(key, ()))):
        seen = _as_read_by(reader, key).value
        if seen is None or getattr(reader.state, "role", None) == writer.state.role:
            continue
        if seen == digest:
            run.board_readers[key].add(reader.path)
        else:
            outdated.append(reader)
    for step in {node.step for node in outdated} & run.root.children.keys():
        affected = (run.root.children[step], *run.root.dependents_of(step))
        outdated += (node for node in affected if node.step != writer.step)
    for node in outdated:
        node.state.outdated = True
        node.mark_changed()
    if paths := sorted({node.path for node in outdated}):
        run.root.forget_views()
        run.record(history.BoardCorrected(writer.path, key, paths[:_PATHS_SHOWN]))
        run.warn(f"board key {key} was corrected after {paths[0]} had read it")
