"""Find the finished writes that a fork, resume, redrive or retry would make again.

A task that goes on under its own idempotency key replays its writes from its journal. So a write is repeated only
where the engine replaces a task with a new one, and this module lists those places.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rolemesh_orchestrator.engine.nodes.inherited import KEPT_WRITES
from rolemesh_orchestrator.engine.nodes.on_error import FALLBACK
from rolemesh_orchestrator.engine.nodes.undo import UNDO
from rolemesh_protocol.errors import Code, Conflict
from rolemesh_protocol.mesh.graph import dependencies
from rolemesh_protocol.mesh.model import Step, Workflow
from rolemesh_protocol.runs.calls import JournalEntry
from rolemesh_protocol.runs.export import Export

Address = tuple[str, ...]
"""Where a node is: the paths of the child runs that lead to it, and then its own path."""

_SHOWN = 10
_PATTERNS = ("review", "vote", "debate", "plan")


class WouldRepeatWrites(Conflict):
    """The action would do again what has already changed something outside. `writes` says what."""

    def __init__(self, writes: Sequence[str]) -> None:
        more = f"; and {len(writes) - _SHOWN:,} more" if len(writes) > _SHOWN else ""
        super().__init__(f"this may repeat writes that were already made: {'; '.join(writes[:_SHOWN])}{more}")
        self.writes = list(writes)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.writes,)


def refuse_repeats(writes: Sequence[str], *, allowed: bool) -> None:
    """Raise WouldRepeatWrites if there are any, unless the caller has said to repeat them."""
    if writes and not allowed:
        raise WouldRepeatWrites(writes)


@dataclass
class RunWrites:
    """The writes of one run in an export. Each is a line for a person, with its place and its arguments."""

    export: Export
    run_id: str
    prefix: str = ""
    """The path that leads to this run from the exported one."""

    def under(self, *paths: str) -> list[str]:
        """All that was written at or below these paths, and has not been undone."""
        seen: set[str] = set()
        return [write for path in paths for write in self._under(path, seen)]

    def on_resume(self, redriven: Mapping[Address, bool]) -> list[str]:
        """What resuming the run would repeat. `redriven` says of each dead letter whether its input is corrected."""
        if undos := [address[0] for address in redriven if address[0].startswith(UNDO)]:
            return self._restarting(undos, redriven)
        undone = [path for path, node in self._nodes.items() if node.get("undone")]
        later = self._steps_after({_step_of(path) for path in [*undone, *(address[0] for address in redriven)]})
        patterns = [_parent_of(path) for path in undone if self._nodes[_parent_of(path)]["kind"] in _PATTERNS]
        writes = self.under(*(step for step in self._children[""] if step in later), *patterns)
        steps = [step for step in self._children[""] if step not in later and step != UNDO]
        return writes + self._restarting(steps, redriven)

    def on_approval(self, approval_id: str) -> list[str]:
        """What the step that asked this question under `on_error: human` would repeat on another try."""
        value = self.export.runs[self.run_id].value
        questions = {path: value(node["approval"]) for path, node in self._nodes.items() if "approval" in node}
        return self._restarting(
            [_parent_of(path) for path, asked in questions.items() if asked["id"] == approval_id], {}
        )

    def _restarting(self, paths: list[str], redriven: Mapping[Address, bool]) -> list[str]:
        reopened = {above for address in redriven for above in _with_ancestors(address[0])}
        below: defaultdict[str, dict[Address, bool]] = defaultdict(dict)
        for address, corrected in redriven.items():
            below[address[0]][address[1:]] = corrected
        writes: list[str] = []
        for path in paths:  # The list grows as the loop goes down the tree.
            node = self._nodes[path]
            if node.get("status") in ("succeeded", "skipped") and path not in reopened:
                continue
            if below[path].get(()) or (node.get("stalemate") and node["kind"] != "review"):
                writes += self.under(*self._sharing_journal(path))
                continue
            if node.get("unusable"):
                writes += self.under(f"{path}/{node['unusable']}")
            if self._nodes.get(f"{path}/{FALLBACK}", {}).get("status") == "succeeded" and node["kind"] == "recover":
                writes += self.under(f"{path}/{FALLBACK}")
            if node.get("error", {}).get("code") == Code.TOO_MANY_FAILURES:
                reopened.update(item for item in self._children[path] if self._nodes[item].get("handled"))
            if child := self._child_run(path):
                writes += child.on_resume(below[path])
            writes += self._not_replayed(path)
            paths += self._children[path]
        return writes

    def _not_replayed(self, path: str) -> Iterator[str]:
        """The writes that the task's next round does not replay.

        They were left out by an attempt that failed with `journal_mismatch`, or their results were refused.
        """
        node = self._nodes[path]
        for entry in self._journal(path) if node.get("status") == "failed" else ():
            if (entry.excused_from or 0) > node.get("round", 0):
                delegated = self.under(f"{path}/{entry.number}") if entry.kind == "delegation" else []
                yield from delegated or [self._line(path, entry.describe())]
            elif entry.may_have_written and (entry.void_from or 0) > node.get("round", 0):
                yield self._line(path, entry.describe())

    def _under(self, path: str, seen: set[str]) -> Iterator[str]:
        """A step with an `undo` is taken to write. What other handlers do by themselves is not known."""
        node = self._nodes.get(path)
        if node is None or node.get("undone") or node.get("key") in self._undone_keys:
            return
        if node["kind"] == "kept":
            yield from self.export.runs[self.run_id].value(node["notes"])[KEPT_WRITES]
        if node["kind"] == "task" and node.get("key") not in seen:  # Drafts under review share one journal.
            seen.add(node.get("key", ""))
            yield from (self._line(path, entry.describe()) for entry in self._journal(path) if entry.is_tool_write)
        if node["kind"] in ("task", "child") and node.get("status") == "succeeded" and self._has_undo(path):
            yield self._line(path, node.get("role") or "its child run")
        if child := self._child_run(path):
            yield from child.under(*(step for step in child._children[""] if step != UNDO))
        for inner in self._children[path]:
            yield from self._under(inner, seen)

    def _line(self, path: str, what: str) -> str:
        return f"{self.prefix}{path}: {what}"

    def _journal(self, path: str) -> Sequence[JournalEntry]:
        return self.export.journals.get(self._nodes[path].get("key", ""), ())

    def _sharing_journal(self, path: str) -> list[str]:
        """This path, and those of the other drafts if it is a draft under review. Each draft has its own delegates."""
        key = self._nodes[path].get("key")
        return self._paths_by_key[key] if key else [path]

    def _child_run(self, path: str) -> "RunWrites | None":
        child = self._nodes[path].get("child")
        return RunWrites(self.export, child, f"{self.prefix}{path}/") if child in self.export.runs else None

    def _has_undo(self, path: str) -> bool:
        step = self._steps.get(_step_of(path))
        return bool(step and step.undo)

    def _steps_after(self, steps: Collection[str]) -> set[str]:
        """The steps that depend on any of these, directly or not."""
        dependents: defaultdict[str, list[str]] = defaultdict(list)
        for name, step in self._steps.items() if steps else ():
            for need in dependencies(step, name):
                dependents[need].append(name)
        later: set[str] = set()
        pending = list(steps)
        while pending:
            found = set(dependents[pending.pop()]) - later
            later |= found
            pending += found
        return later

    @cached_property
    def _nodes(self) -> dict[str, dict[str, Any]]:
        return self.export.runs[self.run_id].nodes

    @cached_property
    def _children(self) -> defaultdict[str, list[str]]:
        """By their parents' paths, in the order in which they ended."""
        children: defaultdict[str, list[str]] = defaultdict(list)
        for path in sorted(filter(None, self._nodes), key=lambda path: (self._nodes[path].get("order", 0), path)):
            children[_parent_of(path)].append(path)
        return children

    @cached_property
    def _paths_by_key(self) -> defaultdict[str, list[str]]:
        paths: defaultdict[str, list[str]] = defaultdict(list)
        for path in sorted(self._nodes):
            paths[self._nodes[path].get("key", "")].append(path)
        return paths

    @cached_property
    def _undone_keys(self) -> set[str]:
        return {node["key"] for node in self._nodes.values() if node.get("undone") and "key" in node}

    @cached_property
    def _steps(self) -> Mapping[str, Step]:
        workflows = self.export.definition["workflows"] if self.export.definition else {}
        workflow = workflows.get(self.export.runs[self.run_id].head.workflow)
        return Workflow.model_validate(workflow).steps if workflow else {}


def _step_of(path: str) -> str:
    return path.partition("/")[0]


def _parent_of(path: str) -> str:
    return path.rpartition("/")[0]


def _with_ancestors(path: str) -> Iterator[str]:
    while path:
        yield path
        path = _parent_of(path)
