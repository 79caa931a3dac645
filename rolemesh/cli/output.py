"""These functions print for the commands. Data goes to stdout, and everything else goes to stderr.

All control characters are escaped, so that no user's text can send commands to the terminal.
"""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import is_dataclass
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rolemesh_protocol.errors import InvalidInput

if TYPE_CHECKING:
    from rolemesh.client.views import RunInfo
    from rolemesh_protocol.messages.result import Failure, Usage

# Exit statuses.
FAILED = 1
BAD_USAGE = 2
INTERRUPTED = 130
PIPE_CLOSED = 141

TABLE_ROWS = 50

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def escape_controls(text: str) -> str:
    """Replace control characters with escapes. Inside JSON, these are read back as the original characters."""
    return _CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def print_note(text: str) -> None:
    print(escape_controls(text), file=sys.stderr, flush=True)


class PipeClosed(Exception):
    """The program that reads stdout has closed it, as `head` does."""


@contextmanager
def writing_stdout() -> Iterator[None]:
    """Raise PipeClosed if the reader of stdout goes away during the block."""
    try:
        yield
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Otherwise the flush at exit fails too.
        raise PipeClosed from None


def print_data(text: str) -> None:
    with writing_stdout():
        print(escape_controls(text), flush=True)


def write_file(path: Path, text: str) -> None:
    try:
        path.write_text(text + "\n", "utf-8", errors="backslashreplace")
    except OSError as error:
        raise InvalidInput(f"cannot write {path}: {error.strerror}") from None


def _to_jsonable(value: Any) -> Any:
    if isinstance(value, datetime):
        return value.isoformat()
    return vars(value) if is_dataclass(value) else value.model_dump()


def as_json(value: Any, *, indent: int | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, indent=indent, default=_to_jsonable)


def run_json_fields(run: RunInfo) -> dict[str, Any]:
    line = {name: getattr(run, name) for name in ("id", "workflow", "status", "output", "error", "usage")}
    return line | ({"warnings": run.warnings} if run.warnings else {})


def shorten(text: str, most: int = 100) -> str:
    """Put the text on one line, and cut it to at most `most` characters."""
    text = " ".join(text.split())
    return text if len(text) <= most else text[: most - 3] + "..."


def local_time(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}"


def format_elapsed(start: datetime | None, end: datetime | None) -> str:
    from rolemesh_protocol.duration import format_duration

    return format_duration(max(0, (end - start).total_seconds())) if start and end else ""


def format_usage(usage: Usage | None) -> str:
    if usage is None or not (usage.tokens or usage.usd):
        return ""
    return f"{usage.tokens:,} tokens" + ("" if usage.usd is None else f", ${usage.usd:,.4f}")


def format_failure(error: Failure) -> str:
    where = f" at step {error.step}" if error.step else ""
    return f"{error.code}{where}: {error.message}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Lay out a table. It is never cut to the terminal's width, so that ids can be copied."""
    cells = [[escape_controls("" if cell is None else str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
