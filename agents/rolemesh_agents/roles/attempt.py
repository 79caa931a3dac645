"""What `ctx` does: one attempt's calls, on its role's kit."""

import asyncio
import inspect
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar
from uuid import UUID

from rolemesh_agents.calls.tracker import CallTracker, blaming
from rolemesh_agents.conversation.loop import ConversationSpec, converse
from rolemesh_agents.conversation.recorded import RecordedConversations
from rolemesh_agents.conversation.toolset import FailedAfterWrite, Toolset
from rolemesh_agents.functions.calling import call_function
from rolemesh_agents.roles.overrides import Kit
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.conversion.declared_type import ANY_JSON, DeclaredType
from rolemesh_protocol.errors import CallFailed, Code
from rolemesh_protocol.mesh.model.memory import REMEMBER
from rolemesh_protocol.messages.waits import Delegation
from rolemesh_protocol.wording import listing

if TYPE_CHECKING:
    from rolemesh_agents.memory.access import Memory

T = TypeVar("T")


class Calls:
    def __init__(self, session: CallTracker, kit: Kit) -> None:
        self.session, self.kit = session, kit
        self.loop = session.loop
        self._half_done: dict[str, CallFailed] = {}
        """The failures of delegates that had written, by their requests."""

    async def at_home(self, call: Coroutine[Any, Any, T]) -> T:
        """A sync handler makes its calls with `asyncio.run`, on another loop than the worker's."""
        if asyncio.get_running_loop() is self.loop:
            return await call
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(call, self.loop))

    @cached_property
    def memory(self) -> "Memory":
        from rolemesh_agents.memory.access import Memory

        return Memory(self)

    @cached_property
    def _turns(self) -> RecordedConversations:
        return RecordedConversations(self.session)

    def is_remember(self, name: str) -> bool:
        """Whether this names the built-in tool."""
        return name == REMEMBER and bool(self.kit.role.memory and self.kit.role.memory.write)

    async def tool(self, name: str, arguments: Any) -> Any:
        result = await self.kit.toolbox.call(self.session, name, ANY_JSON.plain(arguments))
        result = await self.kit.screening.screen(self.session, "tool_results", result)
        self.session.received.append((name, result))
        return ANY_JSON.plain(result)  # A copy, which the caller may change.

    async def delegate(self, role: str, value: Any) -> Any:
        session, own = self.session, self.kit.role
        value = ANY_JSON.plain(value)
        if role not in own.delegates and not session.journal.holds("delegation", role, value):
            message = f"this role may not delegate to {role!r:.80}. Its delegates: {listing(own.delegates) or 'none'}"
            raise CallFailed(Code.NOT_PERMITTED, message)
        session.count("delegations", own.max_delegations, "max_delegations")
        if session.fatal:
            await session.block()
        request, recorded = jsonvalue.fingerprint([role, value]), session.journal.holds("delegation", role, value)
        if request in self._half_done and not recorded:
            raise self._half_done[request]  # A new delegate would make the first one's writes again.
        key = session.journal.key("delegation", role, value)
        if not recorded:
            key = await self._delegated_for_earlier_draft(role, value) or key
        settlement, entry = await session.wait(key, Delegation(role=role, input=value))
        if error := settlement.error:
            if not await session.wrote(entry):
                raise blaming(CallFailed(error.code, f"delegate {role} failed: {error.message}"), entry)
            failure = FailedAfterWrite(error.code, f"delegate {role} failed after it had written: {error.message}")
            self._half_done[request] = blaming(failure, entry)
            raise failure
        session.received.append((role, settlement.output))
        return ANY_JSON.plain(settlement.output)

    async def _delegated_for_earlier_draft(self, role: str, value: Any) -> str | None:
        """The key of the same delegation, if it wrote for an earlier draft. A revision repeats no write."""
        for entry in self.session.journal.of_earlier_drafts("delegation", role, value):
            if await self.session.wrote(entry):
                return entry.key
        return None

    async def ask(self, model: str, message: Any, output: Any, system: str, tools: Sequence[str]) -> Any:
        shape = None if output in (None, str) else DeclaredType.of(output, "output")
        return await self.converse(ConversationSpec(model, system, shape, self.kit.role.reasks), message, tools)

    async def converse(self, brief: ConversationSpec, message: Any, tools: Sequence[str]) -> Any:
        role = self.kit.role
        if others := [
            name for name in tools if name not in (*role.tools, *role.delegates) and not self.is_remember(name)
        ]:
            raise CallFailed(Code.NOT_PERMITTED, f"this role lists no tool or delegate {others[0]!r:.80}")
        prompt = "\n\n".join(filter(None, (self.kit.mesh.instructions.strip(), brief.prompt.strip())))
        brief = replace(brief, prompt=prompt)
        offer = Toolset(self, tools)
        return await converse(self.session, self.kit.desk, self._turns, brief, offer, ANY_JSON.plain(message))

    async def checkpoint(self, name: str, function: Callable[[], Any]) -> Any:
        async def compute() -> Any:
            is_async = inspect.iscoroutinefunction(function)
            return ANY_JSON.plain(await call_function(function, is_async=is_async, threads=None))

        return ANY_JSON.plain((await self.session.checkpoint(name, None, compute)).result)

    def now(self) -> datetime:
        """Written with the next call, so before anything that it could affect."""
        journal = self.session.journal
        key = journal.key("now")
        entry = journal.find(key) or journal.add(
            key, "checkpoint", "now", done=True, result=datetime.now(UTC).isoformat()
        )
        return datetime.fromisoformat(entry.result)

    def uuid(self) -> UUID:
        seed = jsonvalue.fingerprint([self.session.request.idempotency_key, self.session.journal.key("uuid")])
        return UUID(seed, version=4)
