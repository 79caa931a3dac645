"""This module turns JSON values into text to search or embed, and cuts text to a number of tokens."""

from bisect import bisect_right
from collections.abc import Iterator
from typing import Any

from rolemesh_agents.models.tokens import estimate_text


def words_of(value: Any) -> str:
    """The value's strings and numbers. Attachments are left out, and so are keys, which all inputs share."""
    return "\n".join(_leaves(value))


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _leaves(inner)
    elif isinstance(value, str):
        if not (value.startswith("data:") and ";base64," in value[:100]):
            yield value
    elif type(value) in (int, float):
        yield str(value)


def clip(text: str, tokens: int) -> str:
    """The whole text if it fits in this many tokens, or else its start and an ellipsis."""
    longest = tokens * 4
    if len(text) <= longest and estimate_text(text) <= tokens:
        return text
    fitting = bisect_right(range(min(len(text), longest)), tokens, key=lambda end: estimate_text(text[:end] + "…"))
    return text[: max(0, fitting - 1)] + "…"
