"""Memory as a model meets it: data that follows its input, and the `remember` tool."""

import re
from itertools import chain, zip_longest
from typing import TYPE_CHECKING, Any

import structlog

from rolemesh_agents.memory.access import MOST_RECALLED, within
from rolemesh_agents.models.chat import ToolSchema
from rolemesh_agents.models.delimit import as_data
from rolemesh_agents.tools.gateway import ToolFailed
from rolemesh_protocol.errors import CallFailed, Code
from rolemesh_protocol.mesh.model.memory import REMEMBER

if TYPE_CHECKING:
    from rolemesh_agents.roles.attempt import Calls

log = structlog.get_logger()

_ATTACHMENT = re.compile(r"data:\w+/\w+;base64,[A-Za-z0-9+/=]+")


async def remembered(calls: "Calls") -> list[str]:
    """The thread so far, and what the task's input brings to mind."""
    spec, parts = calls.kit.library.spec, []
    if spec.turns:
        conversation = await calls.memory.conversation()
        turns = [{"input": turn.input, "output": turn.output} for turn in conversation.turns]
        parts += await _shown(calls, "summary of the earlier conversation", conversation.summary)
        parts += await _shown(calls, "last turns of the conversation, oldest first", _without_attachments(turns))
    ranked = []
    for name in spec.read:
        found = await calls.memory.recall(name, calls.session.payload, limit=MOST_RECALLED)
        ranked.append([{"in": name, "id": it.id, "date": it.at.date().isoformat(), "text": it.text} for it in found])
    # Scores of different namespaces cannot be compared, so they take turns.
    chosen = within(list(filter(None, chain.from_iterable(zip_longest(*ranked)))), spec.recall_tokens)
    for name in spec.read:
        items = [{key: item[key] for key in ("id", "date", "text")} for item in chosen if item["in"] == name]
        parts += await _shown(calls, f"memory {name}", items)
    return parts


def _without_attachments(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_attachments(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_without_attachments(inner) for inner in value]
    return _ATTACHMENT.sub("[attachment]", value) if isinstance(value, str) else value


async def _shown(calls: "Calls", source: str, value: Any) -> list[str]:
    """It is outside text, as a tool's result is. What a guard blocks is left out, or it would fail every later run."""
    try:
        screen = calls.kit.screening.screen
        return [as_data(source, await screen(calls.session, "tool_results", value))] if value else []
    except ToolFailed as blocked:
        log.warning("memory left out", source=source, reason=str(blocked))
        return []


def writable(calls: "Calls") -> list[str]:
    library = calls.kit.library
    return [name for name in library.spec.write if library.shelf(name, calls.session.request)]


def remember_schema(calls: "Calls") -> ToolSchema:
    library = calls.kit.library
    names = writable(calls) or list(library.spec.write)
    properties: dict[str, Any] = {
        "text": {"type": "string", "description": "One fact, in a sentence that stands by itself."},
        "id": {"type": "string", "description": "Only to replace a memory: its id."},
    }
    if len(names) > 1:
        properties["namespace"] = {"type": "string", "enum": names}
    purposes = [f"{name}: {said}" for name in names if (said := library.namespaces[name].description)]
    parameters = {"type": "object", "properties": properties, "required": [key for key in properties if key != "id"]}
    return ToolSchema(REMEMBER, "\n".join(["Keep a fact for later tasks.", *purposes]), parameters)


async def remember(calls: "Calls", arguments: Any) -> Any:
    """Raises ToolFailed for what the model can mend."""
    calls.kit.toolbox.count(calls.session)
    if calls.session.fatal:
        await calls.session.block()
    given, names = arguments if isinstance(arguments, dict) else {}, writable(calls) or calls.kit.library.spec.write
    namespace = given.get("namespace") or (names[0] if len(names) == 1 else "")
    try:
        return {"id": await calls.memory.remember(namespace, given.get("text", ""), id=given.get("id") or None)}
    except CallFailed as failure:
        if failure.code not in (Code.INVALID_INPUT, Code.NOT_PERMITTED):
            raise
        raise ToolFailed(failure.code, str(failure)) from None
