"""This module defines a row of an input file, and the error that refuses a whole file."""

from dataclasses import dataclass
from typing import Any

from rolemesh_protocol.errors import InvalidInput, RolemeshError

ParsedRow = tuple[int, Any]
"""What a format's parser yields for a row: the row's first line, and its value or an InvalidInput."""


@dataclass(frozen=True, slots=True)
class Row:
    """One row of an input file, with either its value or the reason that it could not be read."""

    number: int
    """The position among the rows, from 1."""
    line: int | None
    """The line of the file on which the row starts."""
    value: Any
    """None when there is an error."""
    error: RolemeshError | None = None


class UnusableFile(InvalidInput):
    """The whole file is refused. `read_rows` adds the file's name to the message."""

    def __init__(self, message: str, line: int | None = None, *, code: str | None = None) -> None:
        super().__init__(message, code=code)
        self.line = line


def excerpt(text: str) -> str:
    """A piece of the file, quoted and short enough for a message."""
    return repr(text if len(text) <= 60 else text[:60] + "...")
