"""A thread's last turns, and a rolling summary of those before them.

A summary is stored with the last turn that it covers, so a later task folds in only the turns since.
"""

from dataclasses import astuple, dataclass
from functools import partial
from typing import Any

from rolemesh_agents.attempt.session import Session
from rolemesh_agents.attempt.shape import ANY
from rolemesh_agents.memory.text import clip, words_of
from rolemesh_agents.models.chat import Chat, Said
from rolemesh_agents.models.delimit import RULE, as_data
from rolemesh_agents.models.desk import ModelDesk
from rolemesh_agents.models.extract import final_text
from rolemesh_agents.models.tokens import estimate_text
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.mesh.model import RoleMemory
from rolemesh_protocol.messages.memory import Turn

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


async def load_conversation(session: Session, desk: ModelDesk, spec: RoleMemory) -> Conversation:
    thread, last, journal = session.request.thread, spec.turns, session.journal
    if not (thread and last):
        return Conversation()
    store, name = session.ledger.memory, jsonvalue.fingerprint([last, spec.summary_model, spec.summary_tokens])

    async def read() -> Any:
        found = await store.transcript(thread, name)
        older = [_shortened(turn, _TOKENS_FOR_A_MODEL) for turn in found.turns[:-last]]
        recent = [astuple(turn) for turn in found.turns[-last:]]
        return ANY.plain(
            {"summary": found.summary, "older": older, "turns": recent, "count": found.count, "origin": found.origin}
        )

    seen = (await session.checkpoint("turns", None, read)).result
    summary, older = seen["summary"], seen["older"]
    for start in range(0, len(older), _TURNS_A_CALL):
        turns, key = older[start : start + _TURNS_A_CALL], journal.key("summary", name)
        through = seen["count"] - last - len(older) + start + len(turns)
        # Its own entry, as a retry asks the models again and the summary was not what failed.
        if entry := journal.find(key):
            summary = entry.result
        else:
            summary = await _fold(session, desk, spec, summary, turns)
            await session.fly(partial(store.save_summary, thread, seen["origin"], name, through, summary))
            journal.add(key, "checkpoint", "summary", done=True, result=summary)
    return Conversation(summary, tuple(Turn(*ANY.plain(turn)) for turn in seen["turns"]))


def _shortened(turn: Turn, tokens: int) -> dict[str, str]:
    return {"input": clip(words_of(turn.input), tokens), "output": clip(words_of(turn.output), tokens)}


async def _fold(session: Session, desk: ModelDesk, spec: RoleMemory, summary: str, turns: list[dict[str, str]]) -> str:
    if spec.summary_model:
        system = f"{_SUMMARISE.format(words=spec.summary_tokens // 2)}\n\n{RULE}"
        message = f"{as_data('summary', summary)}\n\n{as_data('new turns', turns)}"
        news = {"system": system, "user": message}

        async def chat() -> Chat:
            return Chat(system, (Said(message),))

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
