"""A role's tools and delegates, as a model sees them and as its calls to them are answered."""

import asyncio
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from rolemesh_agents.models.chat import ToolCall, ToolSchema
from rolemesh_agents.models.delimit import as_data
from rolemesh_agents.tools.gateway import ToolFailed
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.errors import CallFailed, Code, InvalidInput
from rolemesh_protocol.wording import listing

if TYPE_CHECKING:
    from rolemesh_agents.roles.attempt import Calls

_ENDS_THE_TASK = (Code.DEPTH_EXCEEDED, Code.BUDGET_EXCEEDED, Code.TOO_MANY_CALLS, Code.NOT_PERMITTED, Code.TOO_LARGE)
"""A model that was only told of these would ask again."""

_REASONS = ("multi_step", "separately_deliverable", "isolated")


class FailedAfterWrite(CallFailed):
    """A delegate failed with its work half done. A model is not told, as it would have the work done again."""


class Toolset:
    def __init__(self, calls: "Calls", names: Sequence[str]) -> None:
        self._calls, self._kit, self.names = calls, calls.kit, names

    @property
    def used_up(self) -> bool:
        counts, role = self._calls.session.counts, self._kit.role
        left = {True: role.max_delegations - counts["delegations"], False: role.max_tool_calls - counts["tool calls"]}
        return bool(self.names) and all(left[name in role.delegates] <= 0 for name in self.names)

    async def schemas(self) -> tuple[ToolSchema, ...]:
        return tuple(await asyncio.gather(*map(self._schema, self.names)))

    async def _schema(self, name: str) -> ToolSchema:
        if self._calls.is_remember(name):
            from rolemesh_agents.conversation.memory import remember_schema

            return remember_schema(self._calls)
        if name not in self._kit.role.delegates:
            return await self._kit.toolbox.schema(name)
        takes = dict(await self._kit.delegate_schema(self._calls.session, name))
        parameters: dict[str, Any] = {"type": "object", "properties": {"input": takes}, "required": ["input"]}
        if self._kit.role.delegation_reason == "required":
            why = "Why not do it yourself: it takes several steps, is a deliverable of its own, or needs isolation."
            parameters["properties"]["reason"] = {"type": "string", "enum": list(_REASONS), "description": why}
            parameters["required"].append("reason")
        if definitions := takes.pop("$defs", None):
            parameters["$defs"] = definitions
        description = self._kit.mesh.roles[name].description or f"Hand a piece of work to {name}."
        return ToolSchema(name, description, parameters)

    async def answer(self, call: ToolCall, offered_then: Collection[str]) -> str:
        name = call.name
        try:
            arguments = jsonvalue.loads(call.arguments.strip() or "{}")
            jsonvalue.encode_payload(arguments)
        except InvalidInput as error:
            return self._turn_away(f"the arguments are {error}")
        recorded = self._recorded_as(name, arguments) if name in offered_then else None
        delegating = recorded == "delegation" if recorded else name in self._kit.role.delegates
        if not recorded and (why := self._refusal(name, arguments)):
            return self._turn_away(why)
        try:
            if self._calls.is_remember(name):
                from rolemesh_agents.conversation.memory import remember

                return as_data(name, await remember(self._calls, arguments))
            calling = (
                self._calls.delegate(name, arguments["input"]) if delegating else self._calls.tool(name, arguments)
            )
            return as_data(name, await calling)
        except CallFailed as failure:
            told = failure.code not in _ENDS_THE_TASK if delegating else isinstance(failure, ToolFailed)
            if not told or isinstance(failure, FailedAfterWrite) or getattr(failure, "wants_retry", False):
                raise
            outside = isinstance(failure, ToolFailed) and failure.code == Code.TOOL_ERROR
            said = {"error": str(failure)}
        return as_data(name, await self._screened(said) if outside else said)

    def _recorded_as(self, name: str, arguments: Any) -> str | None:
        """The kind of the journal's entry for this call. It is replayed whatever the role may call today."""
        journal = self._calls.session.journal
        if (
            isinstance(arguments, dict)
            and "input" in arguments
            and journal.holds("delegation", name, arguments["input"])
        ):
            return "delegation"
        return "tool" if journal.holds("tool", name, arguments) else None

    def _refusal(self, name: str, arguments: Any) -> str | None:
        if name not in self.names:
            return f"there is no such tool. You may call: {listing(self.names) or 'none'}"
        if name not in self._kit.role.delegates:
            return None
        if not (isinstance(arguments, dict) and "input" in arguments):
            return 'the arguments must be an object with the key "input"'
        if self._kit.role.delegation_reason == "required" and arguments.get("reason") not in _REASONS:
            return f"do this yourself, unless you can give a reason: {', '.join(_REASONS)}"
        return None

    async def _screened(self, error: dict[str, str]) -> Any:
        """A tool's error may quote outside text just as its result may."""
        try:
            return await self._kit.screening.screen(self._calls.session, "tool_results", error)
        except ToolFailed as blocked:
            return {"error": str(blocked)}

    def _turn_away(self, why: str) -> str:
        self._kit.toolbox.count(self._calls.session)
        return f"Error: {why}"
