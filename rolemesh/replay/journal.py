"""What stands in for the store, the models and the tools while one recorded task runs again."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NoReturn

from rolemesh.replay.json_diff import first_difference, shown
from rolemesh.replay.sandbox import outside_sandbox
from rolemesh_agents.models.chat import Chat, Provider, ProviderError, Reply, ToolResults, ToolSchema, UserMessage
from rolemesh_agents.roles.context import Context
from rolemesh_agents.tools.gateway import BoundCall, ToolImplementation
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.errors import PermanentError
from rolemesh_protocol.messages.result import NO_USAGE, Usage
from rolemesh_protocol.runs.calls import JournalEntry, Receipt, Refusal, Reservation
from rolemesh_protocol.runs.records import RoleContract
from rolemesh_protocol.wording import shorten


@dataclass
class _NoMemory:
    """What a task recalled or remembered is in its journal, so only a new use asks for one of the store's methods."""

    unrecorded: list[str]

    def __getattr__(self, _method: str) -> NoReturn:
        self.unrecorded.append("memory was used in a way that the recording lacks")
        raise PermanentError(self.unrecorded[-1])


@dataclass
class RecordedJournal:
    """One task's journal, as its Ledger."""

    recorded: list[JournalEntry]
    live_model: bool
    contracts: Callable[[str], RoleContract]
    journals: Mapping[str, list[JournalEntry]]
    """Those of all recorded tasks, by their idempotency keys."""
    values: dict[str, bytes] = field(default_factory=dict)
    entries: dict[int, JournalEntry] = field(init=False)
    unrecorded: list[str] = field(default_factory=list)
    """Calls that the task made, and the recording lacks."""
    usage: Usage = NO_USAGE
    strict: bool = True

    def __post_init__(self) -> None:
        """Delegates and the handler itself run again. A call that failed the task is replayed like any other."""
        self.entries = {
            entry.number: entry.model_copy(
                update={"void_from": None, "excused_from": 0 if self.live_model or entry.excused_from else None}
                | ({"settlement": None} if entry.kind == "delegation" else {})
            )
            for entry in self.recorded
            if not (entry.kind == "checkpoint" and entry.name == "output")
            if not (entry.kind == "model" and self.live_model)
        }

    @property
    def memory(self) -> Any:
        return _NoMemory(self.unrecorded)

    async def journal(self, key: str | None = None) -> list[JournalEntry]:
        return self.journals.get(key, []) if key else [entry.model_copy() for entry in self.entries.values()]

    async def write(self, entries: Sequence[tuple[int, bytes]], receipt: Receipt | None = None) -> None:
        self.entries |= {number: JournalEntry.model_validate(jsonvalue.loads(data)) for number, data in entries}
        if receipt and receipt.usage:
            self.usage += receipt.usage
        await asyncio.sleep(0)  # As a store would. An attempt that has cancelled itself takes that here.

    async def reserve(self, reservation: Reservation) -> Refusal | None:
        """There is no cluster to share limits with."""
        return None

    async def hold_back(self, model: str, seconds: float | None) -> int:
        return 10**6  # A 429 is not waited out.

    async def value(self, digest: str) -> Any:
        return jsonvalue.loads(self.values[digest])

    async def contract(self, role: str) -> RoleContract | None:
        return self.contracts(role)

    @property
    def departure(self) -> str | None:
        """The first call that the recording lacks, or else a recorded write that was left out."""
        skipped = (entry for entry in self.entries.values() if entry.excused_from)
        left_out = (f"{_called(entry)} is no longer called with {shown(entry.request)}" for entry in skipped)
        return next(iter(self.unrecorded), None) or next(left_out, None)

    def of_kind(self, kind: str) -> list[JournalEntry]:
        return [entry for entry in self.recorded if entry.kind == kind]


def _called(entry: JournalEntry) -> str:
    return f"{'delegate' if entry.kind == 'delegation' else 'tool'} {entry.name}"


CURRENT_JOURNAL: ContextVar[RecordedJournal] = ContextVar("tape")


class RecordedModel:
    """It is asked only for what the journal lacks, so it says how the request has changed."""

    def __init__(self, name: str) -> None:
        self._name = name

    async def ask(self, chat: Chat) -> Reply:
        tape = CURRENT_JOURNAL.get()
        tape.unrecorded.append(self._what_changed(chat, [entry.request for entry in tape.of_kind("model")]))
        raise ProviderError("unusable", tape.unrecorded[-1])

    def _what_changed(self, chat: Chat, recorded: list[dict[str, Any]]) -> str:
        last = chat.turns[-1]
        if len(chat.turns) == 1 and isinstance(last, UserMessage):
            now = {"system": chat.system, "user": last.text, "tools": [tool.name for tool in chat.tools]}
            openings = [request for request in recorded if "system" in request]
            if closest := max(openings, key=lambda then: sum(then[key] == now[key] for key in now), default=None):
                for key, what in (("system", "prompt"), ("user", "message"), ("tools", "list of tools")):
                    if change := first_difference(closest[key], now[key]):
                        return f"the {what} for model {self._name} changed: {change}"
        after = "its tools' results" if isinstance(last, ToolResults) else shorten(repr(last.text), 200)
        return f"model {self._name} was asked something that the recording lacks, after {after}"

    async def close(self) -> None:
        """It holds nothing."""


class LiveModel:
    def __init__(self, open_provider: Callable[[], Provider]) -> None:
        self._open = open_provider
        self._provider: Provider | None = None

    async def ask(self, chat: Chat) -> Reply:
        with outside_sandbox():
            self._provider = self._provider or self._open()
            return await self._provider.ask(chat)

    async def close(self) -> None:
        if self._provider:
            with outside_sandbox():
                await self._provider.close()


class RecordedTool:
    """The real tool checks the arguments, if it is a function or a model needs its schema. It never runs."""

    def __init__(self, name: str, real: ToolImplementation | None, *, on_server: bool) -> None:
        self._name, self._real = name, real
        self._reaching = outside_sandbox if on_server else nullcontext

    async def schema(self) -> ToolSchema:
        with self._reaching():
            return await self._real.schema() if self._real else ToolSchema(self._name, "", {})

    async def bind(self, arguments: dict[str, Any]) -> tuple[dict[str, Any], BoundCall]:
        """It is asked only for a call that the journal has no result for, as that call was spelled."""
        with self._reaching():
            arguments = (await self._real.bind(arguments))[0] if self._real else arguments
        tape = CURRENT_JOURNAL.get()
        own = [entry for entry in tape.of_kind("tool") if entry.name == self._name]
        asked = [entry.request for entry in tape.of_kind("question") if entry.request.get("tool") == self._name]
        known = [entry.request for entry in own] + [question.get("arguments") for question in asked]
        if arguments not in known:
            change = first_difference(known[-1], arguments) if known else None
            self._unrecorded(
                tape, f"with other arguments: {change}" if change else "and the recording has no such call"
            )

        async def run(_ctx: Context) -> Any:
            for entry in own:
                # A live model may spell the same call in another way.
                if entry.request == arguments and entry.done and not entry.error and tape.live_model:
                    return entry.result
            return self._unrecorded(tape, "and the recording has no result for this call")

        return arguments, run

    def _unrecorded(self, tape: RecordedJournal, how: str) -> NoReturn:
        tape.unrecorded.append(f"tool {self._name} was called {how}")
        raise PermanentError(tape.unrecorded[-1])
