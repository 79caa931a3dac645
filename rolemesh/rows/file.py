"""From a path to rows: the bounds on a file, its text, and which format it holds."""

import re
import sys
from itertools import islice
from pathlib import Path
from typing import Any

from rolemesh.rows.jsonrows import is_json, json_entries
from rolemesh.rows.row import Row, Unusable
from rolemesh.rows.shape import Shape
from rolemesh.rows.table import table_entries
from rolemesh_protocol.bounds import MIB
from rolemesh_protocol.errors import Code, InvalidInput
from rolemesh_protocol.jsonvalue import encode_payload

MAX_FILE_BYTES = 256 * MIB
"""A file is held in memory whole."""

MAX_ROWS = 1_000_000

_STDIN = Path("-")
_WORKBOOKS = {".xlsx", ".xlsm", ".xls", ".ods", ".numbers"}
_LINES = {".jsonl", ".ndjson"}
_FENCED = re.compile(r"```\w*(\n.*\n)```\s*", re.DOTALL)


def read_rows(path: Path, schema: dict[str, Any] | None) -> list[Row]:
    """Read every row of a file, or of standard input when the path is `-`.

    `schema` is the JSON Schema of one row. It names and types the columns of a table; rows are not
    validated against it. Raises InvalidInput when the file as a whole is unusable.
    """
    try:
        return _rows(_text(path), path.suffix.lower(), Shape.of(schema))
    except Unusable as error:
        name = "standard input" if path == _STDIN else str(path)
        where = f"{name}, line {error.line}" if error.line else name
        raise InvalidInput(f"{where}: {error}", code=error.code) from None


def _text(path: Path) -> str:
    """The file's text, with every line ending as a line feed."""
    data = _bytes(path)
    if path.suffix.lower() in _WORKBOOKS or data.startswith(b"PK\x03\x04"):
        raise Unusable("this is a spreadsheet or an archive, not text. Save the sheet as CSV UTF-8")
    data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise Unusable("the text is not UTF-8. Save the file as UTF-8 (in Excel: CSV UTF-8)", line) from None
    if "\0" in text[:2]:
        raise Unusable("the text starts with NUL bytes. Save the file as UTF-8", 1)
    fenced = _FENCED.fullmatch(text)  # as copied from a model's answer
    return fenced[1] if fenced else text


def _bytes(path: Path) -> bytes:
    try:
        if path == _STDIN:
            data = sys.stdin.buffer.read(MAX_FILE_BYTES + 1)
        else:
            _check_size(path.stat().st_size)
            with path.open("rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise Unusable(f"cannot read the file ({error.strerror}). Check the path") from None
    _check_size(len(data))  # a pipe has no size until it is read
    return data


def _check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise Unusable(
            f"the file is larger than the limit of {MAX_FILE_BYTES // MIB} MiB. Split it", code=Code.TOO_LARGE
        )


def _rows(text: str, suffix: str, shape: Shape) -> list[Row]:
    if not text or text.isspace():
        raise Unusable("the file is empty. Give JSON Lines, a JSON array, or CSV with a header line")
    if _holds_json(text, suffix, shape):
        found = json_entries(text, shape, named_lines=suffix in _LINES)
    else:
        found = table_entries(text, shape)
    entries = list(islice(found, MAX_ROWS + 1))
    if not entries:
        raise Unusable("the file has no rows. Add at least one")
    if len(entries) > MAX_ROWS:
        raise Unusable(f"the file has more than the limit of {MAX_ROWS:,} rows. Split it", code=Code.TOO_LARGE)
    return [_row(number, line, value) for number, (line, value) in enumerate(entries, 1)]


def _holds_json(text: str, suffix: str, shape: Shape) -> bool:
    if suffix == ".json" or suffix in _LINES:
        return True
    first = text.lstrip().partition("\n")[0]
    opens = first.startswith(("{", "["))
    if suffix in (".csv", ".tsv"):
        return opens and (is_json(first) or is_json(text))
    # A lone quoted word is both a JSON string and the header of one column.
    return opens or (is_json(first) and not shape.columns and "object" not in shape.types)


def _row(number: int, line: int, value: Any) -> Row:
    try:
        if isinstance(value, InvalidInput):
            raise value
        encode_payload(value)
    except InvalidInput as error:
        return Row(number, line, None, type(error)(f"line {line}: {error}"))
    return Row(number, line, value)
