"""This module presents memory to a model: as data that follows its input, and as the `remember` tool."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import Any

import structlog

from rolemesh_agents.calls.tool_schema import ToolSchema
from rolemesh_agents.conversation.attachments import without_attachments
from rolemesh_agents.memory.access import MAX_RECALLED, Memory, within_tokens
from rolemesh_agents.memory.namespaces import Namespaces
from rolemesh_agents.models.delimit import as_data
from rolemesh_agents.tools.gateway import ToolFailed
from rolemesh_protocol.errors import CallFailed, Code
from rolemesh_protocol.mesh.model.memory import REMEMBER
from rolemesh_protocol.messages.envelope import Envelope

log = structlog.get_logger()


@dataclass
class ModelMemory:
    """This class reads and writes one attempt's memory on behalf of its model."""

    memory: Memory
    namespaces: Namespaces
    request: Envelope
    screen: Callable[[Any], Awaitable[Any]]
    """This runs the role's `tool_results` guards."""

    async def prompt_parts(self, task_input: Any) -> list[str]:
        """The thread so far, and the items that match the task's input, each as delimited data."""
        spec = self.namespaces.role_memory
        parts = []
        if spec.turns:
            conversation = await self.memory.conversation()
            turns = [{"input": turn.input, "output": turn.output} for turn in conversation.turns]
            parts += await self._screened("summary of the earlier conversation", conversation.summary)
            parts += await self._screened("last turns of the conversation, oldest first", without_attachments(turns))
        ranked = []
        for name in spec.read:
            found = await self.memory.recall(name, task_input, limit=MAX_RECALLED)
            ranked.append(
                [{"in": name, "id": it.id, "date": it.at.date().isoformat(), "text": it.text} for it in found]
            )
        # Scores of different namespaces cannot be compared, so their items are interleaved.
        chosen = within_tokens(list(filter(None, chain.from_iterable(zip_longest(*ranked)))), spec.recall_tokens)
        for name in spec.read:
            items = [{key: item[key] for key in ("id", "date", "text")} for item in chosen if item["in"] == name]
            parts += await self._screened(f"memory {name}", items)
        return parts

    async def _screened(self, source: str, value: Any) -> list[str]:
        """Memory is outside text, like a tool's result. Blocked text is left out, or it would fail every later run."""
        try:
            return [as_data(source, await self.screen(value))] if value else []
        except ToolFailed as blocked:
            log.warning("memory left out", source=source, reason=str(blocked))
            return []

    def writable(self) -> list[str]:
        """The namespaces that the role may write, and in which this run has a scope."""
        return [name for name in self.namespaces.role_memory.write if self.namespaces.scope(name, self.request)]

    def remember_schema(self) -> ToolSchema:
        names = self.writable() or list(self.namespaces.role_memory.write)
        properties: dict[str, Any] = {
            "text": {"type": "string", "description": "One fact, in a sentence that stands by itself."},
            "id": {"type": "string", "description": "Only to replace a memory: its id."},
        }
        if len(names) > 1:
            properties["namespace"] = {"type": "string", "enum": names}
        purposes = [f"{name}: {text}" for name in names if (text := self.namespaces.specs[name].description)]
        parameters = {
            "type": "object",
            "properties": properties,
            "required": [key for key in properties if key != "id"],
        }
        return ToolSchema(REMEMBER, "\n".join(["Keep a fact for later tasks.", *purposes]), parameters)

    async def remember(self, arguments: Any) -> Any:
        """Run the `remember` tool. Raises ToolFailed for a mistake that the model can correct."""
        given = arguments if isinstance(arguments, dict) else {}
        names = self.writable() or self.namespaces.role_memory.write
        namespace = given.get("namespace") or (names[0] if len(names) == 1 else "")
        try:
            return {"id": await self.memory.remember(namespace, given.get("text", ""), id=given.get("id") or None)}
        except CallFailed as failure:
            if failure.code not in (Code.INVALID_INPUT, Code.NOT_PERMITTED):
                raise
            raise ToolFailed(failure.code, str(failure)) from None
