"""Find the recorded turns that a conversation must keep, whatever has changed since they were made.

A model words its calls differently each time. So a conversation that started again after a change of its prompt,
tools or message would ask for its writes again, in words that the journal does not know.
"""

import asyncio
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rolemesh_agents.calls.tracker import CallTracker
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.errors import Code
from rolemesh_protocol.messages.result import AttemptError
from rolemesh_protocol.runs.calls import JournalEntry

_ALIKE = 0.5
"""The share of words that an edited prompt or message has in common with the recorded one, at least."""

_COMPARED_CHARS = 20_000


@dataclass
class _Recorded:
    """One recorded conversation. Its turns form a tree, as an attempt may have gone on from an earlier turn."""

    first: JournalEntry
    turns: list[JournalEntry] = field(default_factory=list)
    claimed_by: str | None = None
    """The opening of the conversation that has taken it up in this attempt."""


class _Match(NamedTuple):
    """A recorded conversation that a changed one could go on with."""

    conversation: _Recorded
    last: JournalEntry
    """The last turn to keep."""
    likeness: float
    whole: bool
    """It is the same request in other words, so even its answer is kept if a write followed."""


class RecordedConversations:
    """The conversations in a task's journal when an attempt begins. An opening is the key of a first model call."""

    def __init__(self, session: CallTracker) -> None:
        self._session, self._journal = session, session.journal
        self._previous: dict[int, JournalEntry] = {}
        self._conversations: list[_Recorded] = []
        self._by_opening: defaultdict[str, list[_Recorded]] = defaultdict(list)
        turns = {entry.number: entry for entry in self._journal.recorded if entry.kind == "model"}
        conversation_of: dict[int, _Recorded] = {}
        identities: dict[int, str] = {}
        for turn in turns.values():
            if follows := turn.follows or _link_by_key(turn, identities):
                self._previous[turn.number] = turns[follows]
                conversation = conversation_of[follows]
            elif "tools" in turn.request:
                conversation = _Recorded(turn)
                self._conversations.append(conversation)
            else:  # A summary of a thread's turns is no part of a conversation.
                continue
            conversation_of[turn.number] = conversation
            conversation.turns.append(turn)
            known = self._by_opening[turn.opening or conversation.first.key]
            if not any(each is conversation for each in known):
                known.append(conversation)

    async def to_keep(self, opening: str, request: dict[str, Any], *, only_one: bool) -> list[JournalEntry]:
        """The turns up to the last write, oldest first. `only_one` says that the task has no other conversation."""
        pairing = self._journal.find(_pairing_key(opening))
        if not self._conversations:
            return []
        known = self._by_opening.get(opening, [])
        if pairing:
            known = [each for each in known if each.first.key == opening]
            known += (each for each in self._conversations if each.first.number == pairing.result)
        turns = [turn for each in known for turn in each.turns]
        last_write = await self._session.latest_binding(self._journal.binding)
        if self._session.ledger.strict:
            own = [turn for turn in turns if (turn.opening or turn.key) == opening]
            return self._path_to(own[-1] if own else _last_before(last_write, turns), before=opening)
        if only_one:
            turns = [turn for each in self._conversations for turn in each.turns]
        elif known or pairing:
            await self._claim(known, opening)
        else:
            return await self._adopt(opening, request, last_write)
        return self._path_to(_last_before(last_write, turns))

    def pair(self, opening: str, first_turn: int | None) -> None:
        """Record for later attempts which conversation this one goes on with, or that it goes on with none."""
        earlier = self._journal.find(_pairing_key(opening))
        if earlier is None or earlier.result != first_turn:
            self._journal.add(_pairing_key(opening), "checkpoint", "conversation", done=True, result=first_turn)

    async def _adopt(self, opening: str, request: dict[str, Any], last_write: int) -> list[JournalEntry]:
        """A handler may have many conversations. One that has changed takes up the most alike that is left over."""
        await asyncio.sleep(0)  # Conversations that were begun together claim their own first.
        left = list(filter(self._is_left_over, self._conversations))
        last_known = await self._last_known_write() if left else 0
        found = [match for each in left if (match := self._match(each, request, last_write, last_known))]
        await self._session.until_quiet(lambda: any(self._is_left_over(match.conversation) for match in found))
        if not (found := [match for match in found if self._is_left_over(match.conversation)]):
            return []
        if self._session.stopping.is_set():
            await self._session.block()
        best = max(found, key=lambda match: match.likeness)
        best.conversation.claimed_by = opening
        if best.whole:
            self.pair(opening, best.conversation.first.number)
        return self._path_to(best.last)

    def _is_left_over(self, conversation: _Recorded) -> bool:
        """Nothing in this attempt has taken it up, and a write that came after it has yet to be replayed."""
        return not conversation.claimed_by and conversation.first.number < self._journal.last_unreplayed()

    async def _last_known_write(self) -> int:
        """The number of the last write or request for approval, leaving out delegates that made no write."""
        for entry in sorted(self._journal.binding, key=lambda entry: -entry.number):
            if entry.kind != "delegation" or await self._session.wrote(entry):
                return entry.number
        return 0

    def _match(
        self, conversation: _Recorded, request: dict[str, Any], last_write: int, last_known: int
    ) -> _Match | None:
        first, turns = conversation.first, conversation.turns
        likeness = [_likeness(first.request[part], request[part]) for part in ("system", "user")]
        # With the same code and the same blackboard, another message is another request. It may be one otherwise
        # too, so the recorded answer is used only where a new answer would risk repeating a write.
        reworded = first.setting != self._session.setting and first.number < last_known
        # An answer about the old value of a key that this task writes would overwrite another task's update.
        owned = self._session.team.owned_versions
        outdated = any(owned.get(key, version) != version for key, version in first.owned.items())
        edited = not outdated and (first.request["user"] == request["user"] or reworded)
        whole = edited and min(likeness) >= _ALIKE and first.revision == self._journal.revision
        if not whole:  # Its answer is of no use. The model is shown the turns that called a write, and goes on.
            written = {entry.name for entry in self._journal.binding if entry.acts} & {*request["tools"]}
            turns = [turn for turn in turns if any(name in written for name, _ in turn.result["calls"])]
        last = _last_before(last_write, turns)
        return _Match(conversation, last, sum(likeness), whole) if last else None

    async def _claim(self, conversations: list[_Recorded], opening: str) -> None:
        for conversation in conversations:
            if conversation.claimed_by not in (None, opening):
                self.pair(conversation.claimed_by, None)
                message = (
                    "the handler has changed, and two of its calls to ctx.ask match one recorded conversation. "
                    "Redrive the task to start the new one afresh"
                )
                self._session.abort(AttemptError(code=Code.JOURNAL_MISMATCH, message=message))
                await self._session.block()
            conversation.claimed_by = opening

    def _path_to(self, last: JournalEntry | None, *, before: str | None = None) -> list[JournalEntry]:
        """The turns that lead to this one. They end at one that was voided, or was made under the opening `before`."""
        path = []
        while last:
            path.append(last)
            last = self._previous.get(last.number)
        path.reverse()
        for index, turn in enumerate(path):
            if self._journal.is_void(turn) or (turn.opening or turn.key) == before:
                return path[:index]
        return path


def _pairing_key(opening: str) -> str:
    return f"conversation:{opening}"


def _last_before(number: int, turns: list[JournalEntry]) -> JournalEntry | None:
    return max((turn for turn in turns if turn.number < number), key=lambda turn: turn.number, default=None)


def _likeness(one: str, other: str) -> float:
    """The share of words that two texts have in common. Chinese is taken a character at a time."""
    first, second = (Counter(re.findall(r"[a-z0-9]+|\w", text[:_COMPARED_CHARS].casefold())) for text in (one, other))
    return 2 * (first & second).total() / (first.total() + second.total()) if first or second else 1


def first_identity(request: dict[str, Any], attachments: list[str]) -> str:
    """A digest of a conversation that has just begun."""
    return jsonvalue.fingerprint([request, attachments])


def next_identity(identity: str, reply: int, said: dict[str, Any]) -> str:
    """A digest of the conversation after the reply of this number, and what was said to it."""
    return jsonvalue.fingerprint([identity, reply, said])


def _link_by_key(turn: JournalEntry, identities: dict[int, str]) -> int | None:
    """An entry of release 0.1.0 does not say which turn it follows, but its key was derived from that turn's."""
    if turn.opening:
        return None
    if "system" in turn.request:
        identities[turn.number] = first_identity(turn.request, []) if "tools" in turn.request else ""
        return None
    for number in reversed(identities):
        identity = next_identity(identities[number], number, turn.request)
        if turn.key.startswith(jsonvalue.fingerprint(["model", turn.name, identity])):
            identities[turn.number] = identity
            return number
    return None
