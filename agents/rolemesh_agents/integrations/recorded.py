"""This module finds the recorded turn that an agent goes on from when its request is no longer exactly the same.

An agent's instructions may hold the time, and a deployment may reword them. If the model were asked again, it would
be paid twice, and would ask for its writes again in words that the journal does not know. A turn is reused only if
it is clear whose it is. Otherwise the model is asked, and the tracker refuses any new write with `journal_mismatch`.
"""

import asyncio
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from rolemesh_agents.calls.journal import ENCLOSING_TOOL, Journal
from rolemesh_agents.calls.tracker import CallTracker
from rolemesh_agents.conversation.recorded import MIN_SIMILARITY, similarity
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.errors import CallFailed, Code
from rolemesh_protocol.runs.calls import JournalEntry

_TIMES = re.compile(r"\d{4}-\d\d-\d\d|\d\d?:\d\d(?::\d\d(?:\.\d+)?)?|\b1\d{9}(?:\.\d+|\d{3}|\d{9})?\b")
"""Dates, times of day and Unix times."""


class Turn(NamedTuple):
    """This is a model call that the current attempt has made or replayed."""

    entry: JournalEntry
    setup: dict[str, Any] | None
    """The system prompt and the names of the tools. It is None if the turn was recorded for another request."""
    is_same: bool
    """False once its conversation has reused a turn that was recorded for other messages."""


@dataclass
class RecordedTurns:
    """This class matches the model calls of an attempt's agents with those that its journal held when it began."""

    _journal: Journal
    _tracker: CallTracker
    _environment: dict[str, Any]
    """The fields of an entry that tell the code's version and the blackboard's."""
    _strict: bool
    """Whether a changed request must never get a recorded reply, as in an offline replay."""
    _is_agent_role: bool
    """Whether the task runs only one agent, so that no other can claim its turns."""

    def __post_init__(self) -> None:
        journal = self._journal
        turns = {entry.number: entry for entry in journal.recorded if entry.by_agent}
        live = {entry.key: entry for entry in turns.values() if journal.has(entry.key)}
        self._following: defaultdict[tuple[str | None, int | None], list[JournalEntry]] = defaultdict(list)
        for entry in live.values():
            self._following[entry.within, entry.follows].append(entry)
        written = {entry.name for entry in journal.must_replay if entry.kind != "question"}
        written |= {entry.request.get("tool") for entry in journal.must_replay if entry.kind == "question"}
        written |= {tool.name for entry in journal.must_replay for tool in journal.enclosing(entry)}
        last_write = max((entry.number for entry in journal.must_replay), default=0)
        self._led_to_write: set[int | None] = set()
        """The turns that called a write or a tool that needs approval, and the turns before those."""
        for entry in reversed(turns.values()):
            calls_write = entry.number < last_write and any(name in written for name, _ in entry.result["calls"])
            if calls_write or entry.number in self._led_to_write:
                self._led_to_write |= {entry.number, entry.follows}
        self._setups = _setups_by_turn(turns) if self._strict else {}
        self._claimed: dict[str, bool] = {}
        """The keys of the turns that this attempt has used. True marks one that was used for a changed request."""
        self._wanted: Counter[tuple[str, bool]] = Counter()
        """How many changed requests could use each turn, counted apart for those with the same messages."""

    @property
    def _runs_alone(self) -> bool:
        return self._is_agent_role and ENCLOSING_TOOL.get() is None

    def fields(self, previous: Turn | None) -> dict[str, Any]:
        """The fields of a new turn's entry that later attempts compare."""
        return self._environment | {"by_agent": True, "follows": previous.entry.number if previous else None}

    async def key_to_use(
        self, key: str, model: str, previous: Turn | None, setup: dict[str, Any], added: dict[str, Any]
    ) -> tuple[str, bool]:
        """Return `key`, or that of a recorded turn which stands in for it, and whether the messages are the same."""
        is_same = previous is None or previous.is_same
        if self._claimed.get(key):
            self._journal.add_checkpoint(_ambiguous(key), "conversation", None)
            message = (
                "the handler has changed, and two of its agents match one recorded conversation. "
                "Redrive the task to start the new one afresh"
            )
            raise CallFailed(Code.JOURNAL_MISMATCH, message)
        following = self._following.get((ENCLOSING_TOOL.get(), previous.entry.number if previous else None))
        if following and not self._journal.has(key):
            answers_calls = previous is not None and "tool_results" in added and "earlier" not in added
            unclaimed = [entry for entry in following if entry.key not in self._claimed]

            def of_this_agent(entries: Iterable[JournalEntry]) -> list[JournalEntry]:
                return [entry for entry in entries if answers_calls or _could_be_same_agent(entry.request, setup)]

            same = of_this_agent(entry for entry in unclaimed if is_same and _messages(entry.request) == added)
            usable = [entry for entry in same if self._may_reuse(entry, model, setup)]
            usable = [entry for entry in usable if _differs_only_in_time(entry.request, setup)] or usable
            if not (same_messages := bool(usable)) and not self._strict:
                usable = of_this_agent(entry for entry in unclaimed if entry.number in self._led_to_write)
                if not (answers_calls or (self._runs_alone and previous is None)):
                    usable = [entry for entry in usable if _similar(entry.request, added, "user")]
            if found := await self._choose(usable, same_messages=same_messages, answers_calls=answers_calls):
                self._claimed[found.key] = True
                return found.key, found in same
        self._claimed[key] = False
        return key, is_same

    def _may_reuse(self, entry: JournalEntry, model: str, setup: dict[str, Any]) -> bool:
        """Whether a turn with the same messages is reused, although its instructions or tools were different."""
        if self._strict:
            return entry.name == model and _timeless(setup) in self._setups[entry.number]
        if entry.number in self._led_to_write:
            return True
        if entry.revision != self._journal.revision and not self._is_agent_role:
            return False  # A handler may have put the reviewer's findings in the instructions.
        if entry.setting == self._environment["setting"]:
            return entry.name == model
        # An answer about the old value of a key that this task writes would overwrite another task's update.
        return entry.number < self._journal.last_unreplayed() and entry.owned == self._environment["owned"]

    async def _choose(
        self, usable: list[JournalEntry], *, same_messages: bool, answers_calls: bool
    ) -> JournalEntry | None:
        """`answers_calls` says that the request answers a turn's tool calls, which no other conversation does."""

        def unclaimed() -> list[JournalEntry]:
            left = (entry for entry in usable if entry.key not in self._claimed)
            return [entry for entry in left if not self._journal.has(_ambiguous(entry.key))]

        if not unclaimed():
            return None
        self._wanted.update((entry.key, same_messages) for entry in usable)
        is_alone = answers_calls or self._runs_alone
        if not is_alone:
            await asyncio.sleep(0)  # Agents that were started together claim their own turns first.
            await self._tracker.wait_for_replays(lambda: bool(unclaimed()))
            if self._tracker.stopping:
                await self._tracker.block()
        left = unclaimed()
        if is_alone:
            return max(left, key=lambda entry: (entry.number in self._led_to_write, entry.number))
        left = [entry for entry in left if entry.setting == left[-1].setting]  # A deployment may have asked again.
        if len(left) != 1:
            return None
        rivals = self._wanted[left[0].key, True] + (0 if same_messages else self._wanted[left[0].key, False])
        return left[0] if rivals == 1 else None


def _timeless(setup: dict[str, Any]) -> str:
    return jsonvalue.fingerprint([_TIMES.sub("", setup["system"]), setup["tools"]])


def _differs_only_in_time(request: dict[str, Any], setup: dict[str, Any]) -> bool:
    return "system" in request and _timeless(request) == _timeless(setup)


def _setups_by_turn(turns: dict[int, JournalEntry]) -> dict[int, set[str]]:
    """For each turn, its own setup and those under which a later deployment went on from it."""
    own: dict[int, str] = {}
    for number, entry in turns.items():
        own[number] = _timeless(entry.request) if "system" in entry.request else own[entry.follows or 0]
    setups = {number: {setup} for number, setup in own.items()}
    later: defaultdict[int, set[str]] = defaultdict(set)
    for number, entry in reversed(turns.items()):
        setups[number] |= later[number]
        if entry.follows:
            deployed = entry.setting != turns[entry.follows].setting
            later[entry.follows] |= setups[number] if deployed else later[number]
    return setups


def _ambiguous(key: str) -> str:
    """The key of a checkpoint which says that the turn with this key is used only for exactly its own request."""
    return f"ambiguous:{key}"


def _messages(request: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in request.items() if name not in ("system", "tools")}


def _similar(one: dict[str, Any], other: dict[str, Any], part: str) -> bool:
    return similarity(one.get(part, ""), other.get(part, "")) >= MIN_SIMILARITY


def _could_be_same_agent(request: dict[str, Any], setup: dict[str, Any]) -> bool:
    return bool({*request.get("tools", ())} & {*setup["tools"]}) or _similar(request, setup, "system")
