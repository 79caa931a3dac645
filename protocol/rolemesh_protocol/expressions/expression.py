"""An expression is one compiled string, with the names that it reads."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from rolemesh_protocol.wording import shorten

Scope = Mapping[str, Any]
Render = Callable[[Scope], Any]


@dataclass(frozen=True, slots=True)
class Expression:
    """This is the result of compiling one string.

    `Template` describes the fields, and merges them for a whole value.
    """

    render: Render
    keeps_type: bool
    names: frozenset[str]
    steps: frozenset[str]
    step_fields: frozenset[tuple[str, str]]
    board_keys: frozenset[str]
    whole_board: bool


def locate(source: str) -> str:
    """Return the words that begin an error message and say which expression failed."""
    return f"in `{shorten(' '.join(source.split()), 160)}`"
