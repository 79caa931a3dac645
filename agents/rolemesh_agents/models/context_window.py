"""This module keeps a call within its model's context window, by shortening older tool results."""

from collections.abc import Iterator
from dataclasses import replace

from rolemesh_agents.models.chat import Chat, ProviderError, ToolResults
from rolemesh_agents.models.delimit import condensed
from rolemesh_agents.models.tokens import estimate

_SHARE = 0.8


def _condensing(chat: Chat) -> Iterator[Chat]:
    """The chat, then with one more turn condensed each time, oldest first. The latest results are kept whole."""
    yield chat
    turns = list(chat.turns)
    for index, results in [(index, turn) for index, turn in enumerate(turns) if isinstance(turn, ToolResults)][:-1]:
        turns[index] = ToolResults(tuple(map(condensed, results.texts)))
        yield replace(chat, turns=tuple(turns))


def condense_all(chat: Chat) -> Chat:
    *_, shortest = _condensing(chat)
    return shortest


def fit(chat: Chat, model: str, window: int | None, max_output_tokens: int) -> Chat:
    if window is None:
        return chat
    room = min(int(window * _SHARE), window - max_output_tokens)
    for shorter in _condensing(chat):
        if (size := estimate(shorter)) <= room:
            return shorter
    raise ProviderError(
        "too_long",
        f"the call needs about {size:,} tokens even with older tool results condensed, and model {model} has room "
        f"for {room:,} in its context window of {window:,}. Shorten the input or the tools' results",
    )
