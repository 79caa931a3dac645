"""This module prepares a model's earlier tool calls for sending back, in a form that every server accepts."""

from itertools import count
from typing import Any

from rolemesh_agents.models.chat import ToolCall
from rolemesh_agents.models.providers.encoding import encodable
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.errors import InvalidInput


def as_written(arguments: Any) -> str:
    """A call's arguments as text. Some servers send them as an object."""
    if arguments is None or isinstance(arguments, str):
        return arguments or ""
    try:
        return jsonvalue.dumps(arguments).decode()
    except InvalidInput:
        return repr(arguments)


def sendable_call(name: str, arguments: str, call_id: str, taken: set[str]) -> ToolCall:
    """Give a call a unique id, and arguments that a server will parse. Only earlier calls affect the result."""
    if not call_id or call_id in taken:
        # Nine letters and digits is the one form that every server accepts.
        call_id = next(new for number in count(len(taken)) if (new := f"call{number:05}") not in taken)
    taken.add(call_id)
    try:
        parsed = jsonvalue.loads(arguments)
    except InvalidInput:
        parsed = None
    if not isinstance(parsed, dict):
        arguments = "{}"
    elif "\\u" in arguments and (cleaned := encodable(parsed)) != parsed:
        arguments = as_written(cleaned)
    return ToolCall(name or "unnamed", arguments, call_id)
