"""Whether an output is about its task, by the likeness of their embeddings."""

from typing import Any

from rolemesh_agents.calls.tracker import CallTracker
from rolemesh_agents.guards.verdict import Verdict
from rolemesh_agents.models.embeddings.embedder import TEXT_TOKENS, Embedder
from rolemesh_agents.models.embeddings.vectors import similarities
from rolemesh_agents.models.text import clip, words_of
from rolemesh_protocol.mesh.model import Guard
from rolemesh_protocol.runs.calls import JournalEntry

_PARTS = 8


async def judge(
    session: CallTracker, embedder: Embedder, guard: Guard, output: Any
) -> tuple[Verdict, list[JournalEntry]]:
    """A long input is compared in parts, and the likest counts."""
    task, said = words_of(session.payload).strip(), words_of(output).strip()
    if not task:
        return Verdict(action="pass"), []
    if not said:
        return Verdict(action=guard.action, reason="it has no text"), []

    async def compare() -> float:
        answer, *parts = await embedder.embed(session, [said, *_parts(task)])
        return round(max(similarities(answer, parts)), 4)

    entry = await session.checkpoint("guard relevance", [guard.embeddings, task, said], compare)
    if entry.result >= guard.min_similarity:
        return Verdict(action="pass"), [entry]
    reason = f"its similarity to the task is {entry.result:.2f}, and min_similarity is {guard.min_similarity:g}"
    return Verdict(action=guard.action, reason=reason), [entry]


def _parts(text: str) -> list[str]:
    """All of the text, or of a very long one stretches from its start to its end."""
    size = len(clip(text, TEXT_TOKENS))
    count = min(_PARTS, -(-len(text) // size))
    starts = [(len(text) - size) * number // max(1, count - 1) for number in range(count)]
    return [part for start in starts if (part := text[start : start + size]).strip()]
