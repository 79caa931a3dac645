"""One compiled string."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from rolemesh_protocol.wording import shorten

Scope = Mapping[str, Any]
Render = Callable[[Scope], Any]


@dataclass(frozen=True, slots=True)
class Expression:
    render: Render
    keeps_type: bool
    names: frozenset[str]
    steps: frozenset[str]
    step_fields: frozenset[tuple[str, str]]
    board_keys: frozenset[str]
    whole_board: bool


def locate(source: str) -> str:
    """The words that begin an error's message, and say which expression failed."""
    return f"in `{shorten(' '.join(source.split()), 160)}`"
