"""This module writes what a tool returned as JSON for the journal, and rebuilds it.

The JSON stays readable, so that guards and the scrubbing of secrets see every text in it.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, fields, is_dataclass
from functools import lru_cache
from typing import Any

from langchain_core.messages import BaseMessage, ToolMessage
from langchain_core.tools import BaseTool
from langgraph.errors import ParentCommand
from langgraph.types import Command, Overwrite, Send
from pydantic import PydanticUserError, TypeAdapter

from rolemesh_agents.tools.gateway import InvalidResult
from rolemesh_protocol.jsonvalue import as_text

_CLASS = "langchain_class"
"""An object that is not JSON becomes a dict with the name of its class under this key, beside `value`."""


@dataclass
class ToolResultCodec:
    """This class translates the result of one call. Plain text is journalled as it is."""

    _tool: BaseTool
    _call_id: str
    _history: Sequence[Any]
    """The messages in the graph's state. Their ids differ in each attempt, so a result names them by position."""

    def dump(self, result: Any, notes: dict[str, str]) -> Any:
        """`notes` are stored beside the result. Raises InvalidResult for an object that could not be rebuilt."""
        if not notes and isinstance(result, ToolMessage) and result == self._message(result.text):
            return result.content
        return self._dump(tuple(result) if isinstance(result, list) else result) | notes

    def load(self, recorded: Any) -> Any:
        """A guard, a person or a test may have put any JSON in the place of the result. The model gets it as text."""
        if not (isinstance(recorded, dict) and _CLASS in recorded):
            return self._message(as_text(recorded))
        result = self._load(recorded)
        return list(result) if isinstance(result, tuple) else result

    def _message(self, text: str) -> ToolMessage:
        return ToolMessage(text, name=self._tool.name, tool_call_id=self._call_id)

    def _dump(self, value: Any) -> Any:
        if value is None or type(value) in (str, int, float, bool):
            return value
        if type(value) is list:
            return [self._dump(each) for each in value]
        if type(value) is dict and _CLASS not in value and all(type(key) is str for key in value):
            return {key: self._dump(each) for key, each in value.items()}
        name = class_name(type(value))
        try:
            if loaded_class(name) is type(value):
                return {_CLASS: name, "value": self._dump_parts(value)}
        except (PydanticUserError, TypeError, ValueError):
            pass
        kind = type(value).__name__
        raise InvalidResult(f"it ran, but its result holds an object of the type {kind}, which cannot be journalled")

    def _dump_parts(self, value: Any) -> Any:
        if isinstance(value, BaseMessage):
            ids = [getattr(message, "id", None) for message in self._history]
            return self._dump(dict(value) | {"id": ids.index(value.id) if value.id and value.id in ids else value.id})
        if isinstance(value, Send):
            return self._dump({"node": value.node, "arg": value.arg, "timeout": value.timeout})
        if isinstance(value, Command | Overwrite) and is_dataclass(value):
            return self._dump({each.name: getattr(value, each.name) for each in fields(value) if each.init})
        if isinstance(value, ParentCommand):
            return self._dump(value.args[0])
        if type(value) is dict:
            return [self._dump(list(item)) for item in value.items()]
        if type(value) in (tuple, set, frozenset):
            return self._dump(list(value))
        cls: type = type(value)
        adapter = _adapter(cls)
        text = adapter.dump_json(value, by_alias=True, round_trip=True)
        adapter.validate_json(text)
        return _adapter(object).validate_json(text)

    def _load(self, recorded: Any) -> Any:
        if isinstance(recorded, list):
            return [self._load(each) for each in recorded]
        if not isinstance(recorded, dict):
            return recorded
        if _CLASS not in recorded:
            return {key: self._load(each) for key, each in recorded.items()}
        cls = loaded_class(recorded[_CLASS])
        if cls is None:  # A deployment has removed the class, or only the tool itself imports it.
            return recorded["value"]
        if cls in (dict, tuple, set, frozenset, ParentCommand):
            return cls(self._load(recorded["value"]))
        if not issubclass(cls, BaseMessage | Send | Command | Overwrite):
            return _adapter(cls).validate_json(_adapter(object).dump_json(recorded["value"]))
        parts = self._load(recorded["value"])
        if issubclass(cls, Send):
            return cls(parts["node"], parts["arg"], timeout=parts["timeout"])
        if isinstance(position := parts.get("id"), int):
            parts["id"] = self._history[position].id if position < len(self._history) else None
        return cls(**parts)


def class_name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def loaded_class(name: str) -> Any:
    """The class with this name, or None. It imports nothing, because a name in the journal is not trusted."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, part, None)
    return found if isinstance(found, type) else None


@lru_cache(maxsize=256)
def _adapter(cls: Any) -> TypeAdapter[Any]:
    return TypeAdapter(cls)
