"""A thread's last turns, and a rolling summary of those before them.

A summary is stored with the last turn that it covers, so a later task folds in only the turns since.
"""

from dataclasses import astuple, dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from rolemesh_agents.calls.tracker import CallTracker
from rolemesh_agents.guards.recalled import TO_SCREEN, screen
from rolemesh_agents.models.chat import Chat, UserMessage
from rolemesh_agents.models.delimit import RULE, as_data
from rolemesh_agents.models.extract import final_text
from rolemesh_agents.models.gateway import ModelGateway
from rolemesh_agents.models.text import clip, words_of
from rolemesh_agents.models.tokens import estimate_text
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.conversion.declared_type import ANY_JSON
from rolemesh_protocol.memory import Turn, is_cut
from rolemesh_protocol.mesh.model import RoleMemory

if TYPE_CHECKING:
    from rolemesh_agents.roles.attempt import Calls

_TURNS_A_CALL = 8
_TOKENS_FOR_A_MODEL = 400
_TOKENS_FOR_AN_EXTRACT = 40
"""Of each input and each output."""

_SUMMARISE = (
    "You keep the summary of a conversation. Rewrite it so that it also covers the new turns. Keep names, numbers, "
    "decisions and open questions, and add nothing. Answer with the summary alone, in the conversation's language, "
    "in at most {words} words."
)


@dataclass(frozen=True)
class Conversation:
    summary: str = ""
    """Of the turns before these."""
    turns: tuple[Turn, ...] = ()
    """Oldest first."""


async def load_conversation(calls: "Calls") -> Conversation:
    session, spec, guards = calls.session, calls.kit.library.spec, calls.kit.role.guards.on("input")
    thread, last, journal = session.request.thread, spec.turns, session.journal
    if not (thread and last):
        return Conversation()
    store, settings = session.ledger.memory, jsonvalue.fingerprint([last, spec.summary_model, spec.summary_tokens])
    # A summary of screened turns is shared only by roles that have the same guards.
    guarded = jsonvalue.fingerprint([settings, [guard.check or guard.role or guard.handler for guard in guards]])

    async def read() -> Any:
        found = await store.transcript(thread, guarded if guards else settings)
        # A guard needs the whole turn: the cut might go through what it looks for.
        older = [astuple(turn) if guards else _shortened(turn, _TOKENS_FOR_A_MODEL) for turn in found.turns[:-last]]
        recent = [astuple(turn) for turn in found.turns[-last:]]
        seen = {"summary": found.summary, "older": older, "turns": recent, "count": found.count, "origin": found.origin}
        return ANY_JSON.plain(seen | ({TO_SCREEN: guarded} if guards else {}))

    seen = ANY_JSON.plain((await session.checkpoint("turns", None, read)).result)
    summary, older, recent = seen["summary"], seen["older"], [Turn(*turn) for turn in seen["turns"]]
    if TO_SCREEN in seen:
        summary, passed = await _screened(calls, summary, [*(Turn(*turn) for turn in older), *recent])
        recent = list(filter(None, passed[len(older) :]))
        older = [turn and _shortened(turn, _TOKENS_FOR_A_MODEL) for turn in passed[: len(older)]]
    name = seen.get(TO_SCREEN, settings)
    for start in range(0, len(older), _TURNS_A_CALL):
        turns, key = older[start : start + _TURNS_A_CALL], journal.key("summary", settings)
        through = seen["count"] - last - len(older) + start + len(turns)
        # Its own entry, as a retry asks the models again and the summary was not what failed.
        if entry := journal.find(key):
            summary = entry.result
        else:
            if any(turns):
                summary = await _fold(session, calls.kit.desk, spec, summary, list(filter(None, turns)))
            await session.fly(partial(store.save_summary, thread, seen["origin"], name, through, summary))
            journal.add(key, "checkpoint", "summary", done=True, result=summary)
    if TO_SCREEN in seen and older:
        summary, _ = await _screened(calls, summary, [])
    return Conversation(summary, tuple(recent))


async def _screened(calls: "Calls", summary: str, turns: list[Turn]) -> tuple[str, list[Turn | None]]:
    """A turn whose input is stopped is left out whole, as its output may repeat that input."""
    sides = [side for turn in turns for side in (turn.input, turn.output)]
    if not isinstance(calls.session.payload, str):  # A guard cannot find a field in JSON that was cut off.
        sides = [None if is_cut(side) and side.startswith(("{", "[")) else side for side in sides]
    passed, *sides = await screen(calls, [summary or None, *sides])
    return passed or "", [
        None if given is None and turn.input is not None else replace(turn, input=given, output=answered)
        for turn, given, answered in zip(turns, sides[::2], sides[1::2], strict=True)
    ]


def _shortened(turn: Turn, tokens: int) -> dict[str, str]:
    return {"input": clip(words_of(turn.input), tokens), "output": clip(words_of(turn.output), tokens)}


async def _fold(
    session: CallTracker, desk: ModelGateway, spec: RoleMemory, summary: str, turns: list[dict[str, str]]
) -> str:
    if spec.summary_model:
        system = f"{_SUMMARISE.format(words=spec.summary_tokens // 2)}\n\n{RULE}"
        message = f"{as_data('summary', summary)}\n\n{as_data('new turns', turns)}"
        news = {"system": system, "user": message}

        async def chat() -> Chat:
            return Chat(system, (UserMessage(message),))

        reply, _ = await desk.ask(session, spec.summary_model, jsonvalue.fingerprint(news), news, chat)
        if reply.finish != "refusal" and (written := final_text(reply.text).strip()):
            return clip(written, spec.summary_tokens)
    return extract(summary, turns, spec.summary_tokens)


def extract(summary: str, turns: list[dict[str, str]], tokens: int) -> str:
    """A line for each turn. When they do not fit, the first stays, as it says what the thread is about."""
    lines = summary.splitlines()
    for turn in turns:
        said = (" ".join(clip(turn[side], _TOKENS_FOR_AN_EXTRACT).split()) for side in ("input", "output"))
        lines.append(" -> ".join(said))
    while len(lines) > 2 and estimate_text("\n".join(lines)) > tokens:
        del lines[1]
    return clip("\n".join(lines), tokens)
