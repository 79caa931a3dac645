"""This module reads rows from JSON: one value on each line, one array, or several values that each span lines.

The content decides which it is, because files often have the wrong suffix.
"""

import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from rolemesh.rows.cells.reader import CellReader
from rolemesh.rows.row import ParsedRow, UnusableFile, excerpt
from rolemesh.rows.schema import Column, RowSchema
from rolemesh_protocol.bounds import MAX_NESTING
from rolemesh_protocol.errors import Code, InvalidInput
from rolemesh_protocol.jsonvalue import loads

_SPACE = re.compile(r"\s*")
_ZERO_PADDED_CODE = re.compile(r"\s*0[0-9]{2,}\s*")
_EXTRA = r"^[ \t]*//.*|,(?<![\[{,],)(?=\s*[\]}])"
_STRING_OR_EXTRA = re.compile(rf'("(?:[^"\\\n]|\\.)*+"?)|{_EXTRA}', re.MULTILINE)

# This decoder lets NaN through, so that it fails its own row when that is encoded, not the whole array.
_decode_at = json.JSONDecoder().raw_decode


def is_json(text: str) -> bool:
    return not isinstance(_parse_line(text), InvalidInput)


def json_rows(text: str, schema: RowSchema, *, named_jsonl: bool) -> Iterator[ParsedRow]:
    """`named_jsonl` says that the file's name promises JSON Lines."""
    text = _strict_json(text)
    if text.isspace():
        return iter(())
    if _one_value_a_line(text):
        return ((number, _parse_line(line)) for number, line in _lines(text))
    return _document(text, schema, named_jsonl)


def convert_properties(rows: list[ParsedRow], schema: RowSchema) -> Iterator[ParsedRow]:
    """Convert a text as in a table's cell, where the schema wants a number, a boolean, a date or an enum's value."""

    def texts(name: str) -> Iterator[str]:
        values = (row.get(name) for _, row in rows if isinstance(row, dict))
        return (value for value in values if isinstance(value, str))

    reader = CellReader(texts, schema.columns, ",")
    columns = {name: column for name, column in schema.columns.items() if not column.is_open}
    for line, row in rows:
        if isinstance(row, dict):
            try:
                row = row | {name: _convert(name, columns[name], row[name], reader) for name in row if name in columns}
            except InvalidInput as error:
                row = error
        yield line, row


def _convert(name: str, column: Column, value: Any, reader: CellReader) -> Any:
    if isinstance(value, float) and column.types == {"integer"} and value.is_integer() and abs(value) < 2**53:
        return int(value)
    if not isinstance(value, str) or not value.strip():
        return value
    if column.takes_text:
        return reader.read(name, column, value)
    if column.types <= {"integer", "number", "boolean"} and not _ZERO_PADDED_CODE.fullmatch(value):
        with suppress(InvalidInput):  # The check against the schema then refuses the text.
            return reader.read(name, column, value)
    return value


def _strict_json(text: str) -> str:
    """Blank out what people add to JSON by hand: lines of `//` comments, and a comma before a closing bracket."""
    if not re.search(_EXTRA, text, re.MULTILINE):
        return text
    return _STRING_OR_EXTRA.sub(lambda found: found[1] or " ", text)


def _lines(text: str) -> Iterator[tuple[int, str]]:
    # Not splitlines(), which also breaks at the U+2028 that a JSON string may hold.
    return ((number, line) for number, line in enumerate(io.StringIO(text), 1) if not line.isspace())


def _parse_line(line: str) -> Any:
    try:
        return loads(line.strip())
    except InvalidInput as error:
        cause = error.__context__
        if isinstance(cause, json.JSONDecodeError):
            return InvalidInput(f"{_describe(cause)}. Write one complete JSON value on each line")
        return error


def _describe(error: json.JSONDecodeError) -> str:
    return f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}"


def _one_value_a_line(text: str) -> bool:
    """Whether these are JSON Lines, even if the first of them is broken."""
    lines = _lines(text)
    number, first = next(lines)
    first = first.strip()
    rest = (line for _, line in lines)
    if first[0] not in "[{":
        if is_json(first) or any(map(is_json, rest)):
            return True
        fix = "Remove the line or, if the file is a table, end its name in .csv"
        raise UnusableFile(f"{excerpt(first)} is not JSON. {fix}", number)
    if is_json(first):
        return next(rest, None) is not None
    if first == "{" or first.endswith("[") or (first[0] == "[" and first.endswith(",")):
        return False
    return any(line.startswith(first[0]) and is_json(line) for line in rest) and not is_json(text)


def _document(text: str, schema: RowSchema, named_jsonl: bool) -> Iterator[ParsedRow]:
    cursor = _Cursor(text)
    if text.startswith("[", cursor.position):
        line = cursor.line
        rows = list(cursor.array())
        values = [value for _, value in rows]
        if cursor.at_end():
            is_line = named_jsonl and "\n" not in text.strip()
            yield from [(line, values)] if _is_one_row(values, schema, is_line) else rows
            return
        if "array" not in schema.types:
            raise cursor.broken("more follows the end of the array")
        yield line, values
    while not cursor.at_end():
        yield cursor.line, cursor.value()


def _is_one_row(values: list[Any], schema: RowSchema, is_line: bool) -> bool:
    """Whether a file's only array is one row, rather than the list of rows."""
    if not schema.types and not schema.columns:
        return is_line and not all(isinstance(value, dict) for value in values)
    if schema.types == {"array"}:
        return is_line or (bool(values) and not any(isinstance(value, list) for value in values))
    return False


class _Cursor:
    """Steps through JSON text, so that each value's line is known."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.position = 0
        self.line = 1
        self._move(0)

    def at_end(self) -> bool:
        return self.position == len(self.text)

    def array(self) -> Iterator[ParsedRow]:
        self._take("[")
        while not self._take("]"):
            yield self.line, self.value()
            if not self._take(",") and not self.text.startswith("]", self.position):
                raise self.broken("the array is never closed" if self.at_end() else "expected ',' or ']'")

    def value(self) -> Any:
        try:
            value, end = _decode_at(self.text, self.position)
        except json.JSONDecodeError as error:
            raise UnusableFile(f"{_describe(error)}. Correct the JSON there", error.lineno) from None
        except RecursionError:
            message = f"the value is nested more than {MAX_NESTING} levels deep. Flatten it"
            raise UnusableFile(message, self.line, code=Code.TOO_LARGE) from None
        except ValueError:
            raise self.broken("a number has too many digits") from None
        self._move(end)
        return value

    def broken(self, cause: str) -> UnusableFile:
        return UnusableFile(f"not valid JSON: {cause}. Correct the JSON there", self.line)

    def _take(self, mark: str) -> bool:
        found = self.text.startswith(mark, self.position)
        if found:
            self._move(self.position + 1)
        return found

    def _move(self, position: int) -> None:
        space = _SPACE.match(self.text, position)
        end = space.end() if space else position
        self.line += self.text.count("\n", self.position, end)
        self.position = end
