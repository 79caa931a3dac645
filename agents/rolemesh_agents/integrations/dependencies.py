"""This module journals what a tool changes in its agent's dependencies, and makes that change when it is replayed.

Dependencies are the object that a framework passes to each tool, as `deps` or `context`. A change is recorded for each
field, as its difference from the value that the attempt's first tool call found.
"""

import threading
import typing
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

from pydantic import PydanticUserError, TypeAdapter

from rolemesh_agents.calls.journal import ENCLOSING_TOOL, Journal
from rolemesh_agents.integrations.snapshots import difference, includes, is_record, patched, public_attributes, snapshot
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.errors import CallFailed, Code
from rolemesh_protocol.runs.calls import JournalEntry
from rolemesh_protocol.secrets import Scrubber

_ITEMS = "items"
"""The only field of dependencies that are a list or a set."""
_WATCHERS: WeakValueDictionary[int, "Dependencies"] = WeakValueDictionary()
"""The latest watcher of each mutable object, by the object's id. It shows which objects several attempts share."""
_KNOWN_ROOTS: WeakValueDictionary[int, Any] = WeakValueDictionary()
"""The dependencies that any attempt has watched and that still exist, by their id. It holds no dict or list."""
_LOCK = threading.Lock()
_CANNOT_REBUILD = (AttributeError, KeyError, PydanticUserError, TypeError, ValueError)


class Dependencies:
    """This class watches one object for one attempt."""

    def __init__(self, root: Any, journal: Journal, scrub: Scrubber) -> None:
        self._root = root
        self._journal = journal
        self._scrub = scrub
        self._shared: set[int] = set()
        """The ids of objects that another attempt has too. They may hold another customer's data, and are left out."""
        self._first_values = self._fields()
        with _LOCK:
            for key in map(id, [root, *filter(_is_mutable, self._first_values.values())]):
                if (other := _WATCHERS.get(key)) and (other._journal is not journal or key in other._shared):
                    other._shared.add(key)
                    self._shared.add(key)
                _WATCHERS[key] = self
            if id(root) in _KNOWN_ROOTS:
                self._shared.add(id(root))
            with suppress(TypeError):  # A dict or a list has no weak references.
                _KNOWN_ROOTS[id(root)] = root
        self._initial = self.snapshot()
        self._versions: dict[str, int] = {}
        """The entry number of each field's latest change. Parallel calls are not replayed in the order they ended."""

    def snapshot(self) -> dict[str, Any]:
        return {name: snapshot(value) for name, value in self._fields().items() if self._is_own(value)}

    def record(self, before: dict[str, Any]) -> None:
        """Call this inside a tool's call, once it has run. The changes are saved together with its result."""
        after = self.snapshot()
        gone = before.keys() - self._fields().keys()
        changed = [name for name in after if name not in before or before[name] != after[name]]
        if changes := {name: self._change(name, after) for name in (*changed, *gone)}:
            entry = self._journal.add_checkpoint(_key(ENCLOSING_TOOL.get()), "changed dependencies", changes)
            self._versions |= dict.fromkeys(changes, entry.number)

    def restore(self, call: JournalEntry) -> None:
        """Make the changes that this call made in an earlier attempt. Raises CallFailed if that cannot be done."""
        recorded = self._journal.find(_key(call.key))
        if recorded is None or recorded.number < call.number or self._journal.is_new(recorded):
            return
        for name, change in recorded.result.items():
            latest = self._versions.get(name, 0)
            if recorded.number < latest <= self._journal.recorded[-1].number:
                continue
            value = self._fields().get(name)
            if not self._is_own(value):
                continue
            self._versions[name] = max(latest, recorded.number)
            is_restored = name in self._fields() and jsonvalue.fingerprint(snapshot(value)) == change["to"]
            if not is_restored and latest <= recorded.number:  # Otherwise it would undo a new call's change.
                is_restored = self._apply(name, change)
            reported_key = f"{recorded.key}:{name}"
            if not is_restored and not self._journal.has(reported_key):
                self._journal.add_checkpoint(reported_key, "lost change", name)
                why = "it had another value then" if "patch" in change else "the journal cannot hold its value"
                message = (
                    f"in an earlier attempt, the tool {call.name} changed `{name}` in the agent's deps or context. "
                    f"That change cannot be made again, because {why}. Redrive the task to go on without it"
                )
                raise CallFailed(Code.JOURNAL_MISMATCH, message)

    def _fields(self) -> dict[Any, Any]:
        root = self._root
        if isinstance(root, list | set):
            return {_ITEMS: root}
        if isinstance(root, dict):
            return dict(root) if all(isinstance(key, str) for key in list(root)) else {_ITEMS: root}
        return public_attributes(root)

    def _is_own(self, value: Any) -> bool:
        return not self._shared & {id(self._root), id(value)}

    def _change(self, name: str, after: dict[str, Any]) -> dict[str, Any]:
        """A change has a patch only if that rebuilds the very same value, and holds no secret."""
        initial = self._initial.get(name)
        change: dict[str, Any] = {"from": jsonvalue.fingerprint(initial), "to": jsonvalue.fingerprint(after.get(name))}
        if name not in after:
            return change | {"patch": None}
        patch = difference(initial, after[name])
        value = self._fields()[name]
        with suppress(*_CANNOT_REBUILD):
            if self._scrub.data(patch) == patch and self._rebuilt(name, after[name]) == value:
                change |= {"patch": patch, "in_place": _is_mutable(value) and value is self._first_values.get(name)}
        return change

    def _apply(self, name: str, change: dict[str, Any]) -> bool:
        """Return whether the change could be made."""
        root, initial = self._root, self._initial.get(name)
        with suppress(*_CANNOT_REBUILD):
            if (patch := change["patch"]) is None:
                (root if isinstance(root, dict) else vars(root)).pop(name, None)
                return True
            # Sharing cannot always be noticed for a dict, so an assignment to its key needs the same old value too.
            is_assignment = "value" in patch and id(root) in _KNOWN_ROOTS
            if not is_assignment and jsonvalue.fingerprint(initial) != change["from"]:
                return includes(initial, patch)  # An object that has outlived the earlier attempt still has it.
            value = self._rebuilt(name, patched(initial, patch))
            if change["in_place"]:  # The handler may hold that object too.
                _overwrite(self._fields()[name], value)
            elif isinstance(root, dict):
                root[name] = value
            else:
                setattr(root, name, value)
            return True
        return False

    def _rebuilt(self, name: str, described: Any) -> Any:
        """The field's annotation tells the type of its value. Without one, the value is plain JSON."""
        hint = Any
        with suppress(NameError):  # An annotation may name a class that is imported only for type checkers.
            hint = typing.get_type_hints(type(self._root)).get(name, Any)
        return TypeAdapter(hint).validate_json(jsonvalue.dumps(described))


def _overwrite(target: Any, value: Any) -> None:
    if isinstance(target, list):
        target[:] = value
    elif isinstance(target, dict | set):
        target.clear()
        target.update(value)
    else:
        for name, each in public_attributes(value).items():
            object.__setattr__(target, name, each)


def _is_mutable(value: Any) -> bool:
    return isinstance(value, dict | list | set) or is_record(value)


def _key(call: str | None) -> str:
    return f"changes:{call}"
