"""Printing. Data goes to stdout, and all else to stderr. No user's text can drive the terminal."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import is_dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rolemesh.client.views import RunInfo
    from rolemesh_protocol.messages.result import Usage

FAILED, BAD_USAGE, INTERRUPTED, PIPE_CLOSED = 1, 2, 130, 141
TABLE_ROWS = 50

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def escape_controls(text: str) -> str:
    """Control characters as escapes, which JSON reads back as they were."""
    return _CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def print_note(text: str) -> None:
    print(escape_controls(text), file=sys.stderr, flush=True)


class PipeClosed(Exception):
    """Whatever read stdout has had enough, as `head` does."""


def print_data(text: str) -> None:
    try:
        print(escape_controls(text), flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would fail too
        raise PipeClosed from None


def _plain(value: Any) -> Any:
    if isinstance(value, datetime):
        return value.isoformat()
    return vars(value) if is_dataclass(value) else value.model_dump()


def as_json(value: Any, *, indent: int | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, indent=indent, default=_plain)


def run_line(run: RunInfo) -> dict[str, Any]:
    line = {name: getattr(run, name) for name in ("id", "workflow", "status", "output", "error", "usage")}
    return line | ({"warnings": run.warnings} if run.warnings else {})


def shorten(text: str, most: int = 100) -> str:
    text = " ".join(text.split())
    return text if len(text) <= most else text[: most - 3] + "..."


def local_time(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}"


def took(start: datetime | None, end: datetime | None) -> str:
    from rolemesh_protocol.duration import format_duration

    return format_duration(max(0, (end - start).total_seconds())) if start and end else ""


def format_usage(usage: Usage | None) -> str:
    if usage is None or not (usage.tokens or usage.usd):
        return ""
    return f"{usage.tokens:,} tokens" + ("" if usage.usd is None else f", ${usage.usd:,.4f}")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Never cut to the terminal's width, so that ids can be copied."""
    cells = [[escape_controls("" if cell is None else str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
