"""Run a role's guards. A guard that cannot give a verdict lets nothing through."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from rolemesh_agents.calls.tracker import CallTracker, blaming
from rolemesh_agents.functions.calling import call_function
from rolemesh_agents.functions.signature import OneValueCall, Signature
from rolemesh_agents.guards.verdict import Verdict
from rolemesh_agents.roles.context import Context
from rolemesh_agents.tools.gateway import ToolFailed, refusal
from rolemesh_protocol.conversion.declared_type import DeclaredType
from rolemesh_protocol.errors import CallFailed, Code, InvalidInput, InvalidMesh
from rolemesh_protocol.mesh.model import Guard
from rolemesh_protocol.messages.waits import Delegation, Question
from rolemesh_protocol.runs.calls import JournalEntry

if TYPE_CHECKING:
    from rolemesh_agents.models.embeddings.embedder import Embedder

_PLACES = {"input": "input", "output": "output", "tool_results": "tool result"}


class GuardFunction:
    """It takes the value, and may take `ctx`. Returning None passes."""

    def __init__(self, function: Any) -> None:
        self._function, self._signature = function, Signature.of(function)
        self._call = OneValueCall(self._signature, "guard")
        if self._call.parameter is None or isinstance(function, type):
            raise InvalidMesh("a guard must be a function that takes the value to check")
        self._takes = DeclaredType.of(self._call.hint, "value")

    async def __call__(self, value: Any, ctx: Context) -> Any:
        call = partial(self._call, self._function, self._takes.load(DeclaredType().plain(value)), ctx)
        returned = await call_function(call, is_async=self._signature.is_async, threads=None)
        return DeclaredType.of(Verdict, "verdict").plain(Verdict(action="pass") if returned is None else returned)


class Guards:
    def __init__(
        self,
        guards: Callable[[str], Sequence[Guard]],
        functions: Mapping[str, GuardFunction],
        embedder: Callable[[str], "Embedder"],
    ) -> None:
        self._guards = {place: guards(place) for place in _PLACES}
        self._functions, self._embedder = functions, embedder

    def covers(self, place: str) -> bool:
        return bool(self._guards[place])

    async def screen(self, session: CallTracker, place: str, value: Any, *sources: JournalEntry) -> Any:
        """The value that may go on. `sources` are the entries that it came from."""
        for guard in self._guards[place]:
            name = f"guard {guard.check or guard.handler or guard.role}"
            verdict, entries = await self._verdict(session, guard, name, value)
            why = f": {verdict.reason}" if verdict.reason else ""
            stopped = f"{name} blocked the {_PLACES[place]}{why}" if verdict.action == "block" else None
            if verdict.action == "rewrite":
                value = verdict.value
            elif verdict.action == "human":
                text = f"The {name} stopped this {_PLACES[place]}{why}\nApprove it, answer with another, or reject it."
                key = session.journal.key("guard question", name, place, value)
                settlement, asked = await session.wait(key, Question(kind="guard", question=text, arguments=value))
                if settlement.verdict == "answered":
                    value = settlement.output
                elif settlement.verdict != "approved":
                    stopped = f"{name} stopped the {_PLACES[place]}, and {refusal(settlement, 'it')[1]}"
                    entries.append(asked)
            if stopped:
                kind = ToolFailed if place == "tool_results" else CallFailed
                raise blaming(kind(Code.BLOCKED, stopped), *sources, *entries)
        return value

    async def _verdict(
        self, session: CallTracker, guard: Guard, name: str, value: Any
    ) -> tuple[Verdict, list[JournalEntry]]:
        if guard.check == "relevance":
            from rolemesh_agents.guards.relevance import judge

            return await judge(session, self._embedder(guard.embeddings or ""), guard, value)
        if guard.check:
            from rolemesh_agents.guards.injection import find_injection

            reason = find_injection(value)
            return Verdict(action=guard.action, reason=reason) if reason else Verdict(action="pass"), []
        try:
            if guard.role:
                key = session.journal.key("guard", guard.role, value)
                settlement, entry = await session.wait(key, Delegation(role=guard.role, input=value, guards=True))
                if error := settlement.error:
                    raise blaming(CallFailed(error.code, f"{name} failed: {error.message}"), entry)
                said = settlement.output
            else:
                check: Callable[[], Awaitable[Any]] = partial(
                    self._functions[guard.handler or ""],
                    value,
                    Context.for_tool(session.request, name, session.journal.reads),
                )
                entry = await session.checkpoint(name, value, check)
                said = entry.result
            return DeclaredType.of(Verdict, "verdict").load(said), [entry]
        except InvalidInput as error:
            failure = CallFailed(Code.BLOCKED, f"{name} gave no verdict: {error}")
            raise (blaming(failure, entry) if guard.role else failure) from None
