"""The `relevance` guard checks that an output is about its task, by the similarity of their embeddings."""

import math
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from rolemesh_agents.calls.tracker import CallTracker
from rolemesh_agents.guards.verdict import Verdict
from rolemesh_agents.models.embeddings.embedder import TEXT_TOKENS
from rolemesh_agents.models.embeddings.vectors import similarities
from rolemesh_agents.models.text import clip, words_of
from rolemesh_protocol.mesh.model import Guard
from rolemesh_protocol.runs.calls import JournalEntry

_MAX_PARTS = 8
_Embed = Callable[[Sequence[str]], Awaitable[list[bytes]]]


async def check_relevance(
    guard: Guard, task_input: Any, output: Any, embed: _Embed, tracker: CallTracker
) -> tuple[Verdict, list[JournalEntry]]:
    """A long input is compared in parts, and the most similar part counts."""
    task, answer = words_of(task_input).strip(), words_of(output).strip()
    if not task:
        return Verdict(action="pass"), []
    if not answer:
        return Verdict(action=guard.action, reason="it has no text"), []

    async def compare() -> float:
        vector, *parts = await embed([answer, *_parts(task)])
        return round(max(similarities(vector, parts)), 4)

    entry = await tracker.checkpoint("guard relevance", [guard.embeddings, task, answer], compare)
    if entry.result >= guard.min_similarity:
        return Verdict(action="pass"), [entry]
    reason = f"its similarity to the task is {entry.result:.2f}, and min_similarity is {guard.min_similarity:g}"
    return Verdict(action=guard.action, reason=reason), [entry]


def _parts(text: str) -> list[str]:
    """Cut the text into parts that a model can embed. A very long text is sampled evenly from start to end."""
    size = len(clip(text, TEXT_TOKENS))
    count = min(_MAX_PARTS, math.ceil(len(text) / size))
    starts = [(len(text) - size) * number // max(1, count - 1) for number in range(count)]
    return [part for start in starts if (part := text[start : start + size]).strip()]
