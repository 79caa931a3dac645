"""This module loads a conversation thread's last turns, and updates the summary of the turns before them.

A summary is stored with the number of the last turn that it covers, so a later task adds only the turns since.
"""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from functools import partial
from typing import Any, Protocol

from rolemesh_agents.calls.journal import Journal
from rolemesh_agents.calls.tracker import CallTracker
from rolemesh_agents.models.chat import Chat, UserMessage
from rolemesh_agents.models.delimit import RULE, as_data
from rolemesh_agents.models.extract import final_text
from rolemesh_agents.models.gateway import ModelGateway, reply_of
from rolemesh_agents.models.text import clip, words_of
from rolemesh_agents.models.tokens import estimate_text
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.conversion.declared_type import ANY_JSON
from rolemesh_protocol.memory import MemoryStore, Turn, is_cut
from rolemesh_protocol.mesh.model import RoleMemory

TO_SCREEN = "to_screen"
"""This key marks a journalled read whose text the input guards must see.

A read without it was made before the role had guards, or by release 0.1.0. Its text has already been used unscreened,
and the calls that were recorded after it must still match.
"""

_TURNS_PER_CALL = 8
_TOKENS_FOR_A_MODEL = 400
_TOKENS_FOR_AN_EXTRACT = 40
"""Each input and each output of a turn is cut to one of these two sizes before it is summarised."""

_SUMMARISE = (
    "You keep the summary of a conversation. Rewrite it so that it also covers the new turns. Keep names, numbers, "
    "decisions and open questions, and add nothing. Answer with the summary alone, in the conversation's language, "
    "in at most {words} words."
)


class InputGuards(Protocol):
    """This is what memory needs of the role's input guards."""

    task_input: Any

    @property
    def names(self) -> Sequence[str | None]:
        """The guards' names. It is empty if the role has none."""

    async def screen(self, values: Sequence[Any]) -> list[Any]:
        """Return each value as the guards let it pass, or None in its place."""


@dataclass(frozen=True)
class Conversation:
    """A conversation is what a role is told of its thread."""

    summary: str = ""
    """The summary of all turns before `turns`."""
    turns: tuple[Turn, ...] = ()
    """The last turns, oldest first."""


@dataclass
class ThreadLoader:
    """The loader reads a thread for one attempt, and brings its summary up to date."""

    spec: RoleMemory
    store: MemoryStore
    journal: Journal
    tracker: CallTracker
    models: ModelGateway
    guards: InputGuards

    async def load(self, thread: str, last: int) -> Conversation:
        settings = jsonvalue.fingerprint([last, self.spec.summary_model, self.spec.summary_tokens])
        entry = await self.tracker.checkpoint("turns", None, partial(self._read, thread, last, settings))
        read = ANY_JSON.plain(entry.result)
        summary, older = read["summary"], read["older"]
        recent = [Turn(*turn) for turn in read["turns"]]
        if TO_SCREEN in read:
            summary, passed = await self._screened(summary, [*(Turn(*turn) for turn in older), *recent])
            recent = list(filter(None, passed[len(older) :]))
            older = [_shortened(turn) if turn else None for turn in passed[: len(older)]]
        summary_id = read.get(TO_SCREEN, settings)
        for start in range(0, len(older), _TURNS_PER_CALL):
            batch = older[start : start + _TURNS_PER_CALL]
            # A retry makes the failed attempt's model calls again. With an entry of its own, the summary is kept.
            key = self.journal.next_key("summary", settings)
            if recorded := self.journal.find(key):
                summary = recorded.result
                continue
            if any(batch):
                summary = await self._summarise(summary, list(filter(None, batch)))
            through = read["count"] - last - len(older) + start + len(batch)
            await self.tracker.run(
                partial(self.store.save_summary, thread, read["origin"], summary_id, through, summary)
            )
            self.journal.add_checkpoint(key, "summary", summary)
        if TO_SCREEN in read and older:
            summary, _ = await self._screened(summary, [])
        return Conversation(summary, tuple(recent))

    async def _read(self, thread: str, last: int, settings: str) -> Any:
        names = self.guards.names
        # A summary of screened turns is shared only by roles that have the same guards.
        summary_id = jsonvalue.fingerprint([settings, names]) if names else settings
        found = await self.store.transcript(thread, summary_id)
        # A guard needs the whole turn, because a cut might go through what it looks for.
        older = [astuple(turn) if names else _shortened(turn) for turn in found.turns[:-last]]
        recent = [astuple(turn) for turn in found.turns[-last:]]
        read = {"summary": found.summary, "older": older, "turns": recent, "count": found.count, "origin": found.origin}
        return ANY_JSON.plain(read | {TO_SCREEN: summary_id} if names else read)

    async def _screened(self, summary: str, turns: list[Turn]) -> tuple[str, list[Turn | None]]:
        """A turn whose input is blocked is left out whole, because its output may repeat that input."""
        sides = [side for turn in turns for side in (turn.input, turn.output)]
        if not isinstance(self.guards.task_input, str):  # A guard cannot find a field in JSON that was cut off.
            sides = [None if is_cut(side) and side.startswith(("{", "[")) else side for side in sides]
        passed, *sides = await self.guards.screen([summary or None, *sides])
        return passed or "", [
            None if given is None and turn.input is not None else replace(turn, input=given, output=answered)
            for turn, given, answered in zip(turns, sides[::2], sides[1::2], strict=True)
        ]

    async def _summarise(self, summary: str, turns: list[dict[str, str]]) -> str:
        """Add the turns to the summary: with the summary model if there is one, or else as extracts."""
        model, tokens = self.spec.summary_model, self.spec.summary_tokens
        if model:
            system = f"{_SUMMARISE.format(words=tokens // 2)}\n\n{RULE}"
            message = f"{as_data('summary', summary)}\n\n{as_data('new turns', turns)}"
            request = {"system": system, "user": message}

            async def build_chat() -> Chat:
                return Chat(system, (UserMessage(message),))

            key = self.journal.next_key("model", model, jsonvalue.fingerprint(request))
            reply = reply_of(await self.models.call(key, model, request, build_chat))
            if reply.finish != "refusal" and (written := final_text(reply.text).strip()):
                return clip(written, tokens)
        return _with_extracts(summary, turns, tokens)


def _shortened(turn: Turn) -> dict[str, str]:
    return {side: clip(words_of(getattr(turn, side)), _TOKENS_FOR_A_MODEL) for side in ("input", "output")}


def _with_extracts(summary: str, turns: list[dict[str, str]], tokens: int) -> str:
    """Add a line for each turn. If the lines do not fit, the first one stays, as it says what the thread is about."""
    lines = summary.splitlines()
    for turn in turns:
        sides = (" ".join(clip(turn[side], _TOKENS_FOR_AN_EXTRACT).split()) for side in ("input", "output"))
        lines.append(" -> ".join(sides))
    while len(lines) > 2 and estimate_text("\n".join(lines)) > tokens:
        del lines[1]
    return clip("\n".join(lines), tokens)
