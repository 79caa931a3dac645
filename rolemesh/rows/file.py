"""This module reads an input file: it checks the size, decodes the text, and chooses the parser for the format."""

import codecs
import re
import sys
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import webencodings  # type: ignore[import-untyped]

from rolemesh.rows.json_rows import convert_properties, is_json, json_rows
from rolemesh.rows.row import ParsedRow, Row, UnusableFile
from rolemesh.rows.schema import RowSchema
from rolemesh.rows.tables.delimited import read_delimited
from rolemesh.rows.tables.records import table_rows
from rolemesh.rows.tables.workbook import read_workbook
from rolemesh_protocol.bounds import MIB
from rolemesh_protocol.errors import Code, InvalidInput
from rolemesh_protocol.jsonvalue import encode_payload

MAX_FILE_BYTES = 256 * MIB
"""A file is held in memory whole."""

MAX_ROWS = 1_000_000

_STDIN = Path("-")
_OTHER_WORKBOOKS = {".xlsb", ".ods", ".numbers"}
_ZIP_SIGNATURE = b"PK\x03\x04"
_XLS_SIGNATURE = b"\xd0\xcf\x11\xe0"
"""An .xlsx file with a password starts with this too."""
_ENCODING_FIX = "Name its encoding, as in --encoding windows-1252, or save the file as UTF-8"
_JSON_LINES_SUFFIXES = {".jsonl", ".ndjson"}
_FENCED = re.compile(r"```\w*(\n.*\n)```\s*", re.DOTALL)

T = TypeVar("T")


def read_rows(
    path: Path, schema: dict[str, Any] | None, *, encoding: str = "utf-8", sheet: str | None = None
) -> list[Row]:
    """Read every row of a file, or of standard input when the path is `-`.

    `schema` is the JSON Schema of one row. It names and types the columns of a table; rows are not
    validated against it. `encoding` applies to text that has no byte-order mark, and `sheet` names a sheet of a
    workbook. Raises InvalidInput when the file as a whole is unusable.
    """
    try:
        parsed = _parse(_read_bytes(path), path.suffix.lower(), RowSchema.of(schema), encoding, sheet)
        rows = [_row(number, line, value) for number, (line, value) in enumerate(parsed, 1)]
        if not rows:
            raise UnusableFile("the file has no rows. Add at least one")
    except UnusableFile as error:
        name = "standard input" if path == _STDIN else str(path)
        where = f"{name}, line {error.line}" if error.line else name
        raise InvalidInput(f"{where}: {error}", code=error.code) from None
    return rows


def _parse(data: bytes, suffix: str, schema: RowSchema, encoding: str, sheet: str | None) -> Iterable[ParsedRow]:
    if suffix in _OTHER_WORKBOOKS or data.startswith(_XLS_SIGNATURE):
        fix = "Save it as .xlsx or CSV, with no password"
        raise UnusableFile(f"this spreadsheet is not .xlsx, or has a password. {fix}")
    if data.startswith(_ZIP_SIGNATURE):
        header, sheet_records = read_workbook(data, schema, sheet, max_bytes=MAX_FILE_BYTES, max_rows=MAX_ROWS)
        return table_rows(header, sheet_records, schema)
    if sheet is not None:
        raise UnusableFile("this is not a workbook, so it has no sheets. Leave out --sheet")
    text = _decode(data, encoding)
    if not text or text.isspace():
        raise UnusableFile("the file is empty. Give JSON Lines, a JSON array, or CSV with a header line")
    if _holds_json(text, suffix, schema):
        rows = json_rows(text, schema, named_jsonl=suffix in _JSON_LINES_SUFFIXES)
        return convert_properties(within_row_limit(rows), schema)
    header, records = read_delimited(text, schema)
    return table_rows(header, within_row_limit(records), schema)


def _decode(data: bytes, encoding: str) -> str:
    """The file's text, with every line ending as a line feed."""
    try:
        text: str = webencodings.decode(data, _encoding_named(encoding), errors="strict")[0]
    except UnicodeDecodeError as error:
        line = max(error.object.count(end, 0, error.start) for end in (b"\n", b"\r")) + 1
        raise UnusableFile(f"the text is not valid {error.encoding.upper()}. {_ENCODING_FIX}", line) from None
    if "\0" in text[:2]:
        raise UnusableFile(f"the text starts with NUL bytes. {_ENCODING_FIX}", 1)
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    fenced = _FENCED.fullmatch(text)  # Text copied from a model's answer may be in a Markdown code block.
    return fenced[1] if fenced else text


def _encoding_named(name: str) -> Any:
    """Look up the name among the web's encodings, and then among Python's, which has more, such as `cp850`."""
    try:
        known = webencodings.lookup(name)
        if known is None:
            "".encode(name)  # This refuses Python's codecs that are not for text, such as `hex`.
        return known or webencodings.Encoding(name, codecs.lookup(name))
    except (LookupError, ValueError):
        raise InvalidInput(f"--encoding {name}: no such encoding. Give one such as windows-1252 or gb18030") from None


def _read_bytes(path: Path) -> bytes:
    try:
        if path == _STDIN:
            data = sys.stdin.buffer.read(MAX_FILE_BYTES + 1)
        else:
            _check_size(path.stat().st_size)
            with path.open("rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UnusableFile(f"cannot read the file ({error.strerror}). Check the path") from None
    _check_size(len(data))  # A pipe has no size until it is read.
    return data


def _check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        message = f"the file is larger than the limit of {MAX_FILE_BYTES // MIB} MiB. Split it"
        raise UnusableFile(message, code=Code.TOO_LARGE)


def within_row_limit(rows: Iterable[T]) -> list[T]:
    """Rows are counted before any cell is converted, so that a file with too many is refused quickly."""
    taken = list(islice(rows, MAX_ROWS + 1))
    if len(taken) > MAX_ROWS:
        raise UnusableFile(f"the file has more than the limit of {MAX_ROWS:,} rows. Split it", code=Code.TOO_LARGE)
    return taken


def _holds_json(text: str, suffix: str, schema: RowSchema) -> bool:
    if suffix == ".json" or suffix in _JSON_LINES_SUFFIXES:
        return True
    first = text.lstrip().partition("\n")[0]
    opens = first.startswith(("{", "["))
    if suffix in (".csv", ".tsv"):
        return opens and (is_json(first) or is_json(text))
    # A lone quoted word is both a JSON string and the header of one column.
    return opens or (is_json(first) and not schema.columns and "object" not in schema.types)


def _row(number: int, line: int, value: Any) -> Row:
    try:
        if isinstance(value, InvalidInput):
            raise value
        encode_payload(value)
    except InvalidInput as error:
        return Row(number, line, None, type(error)(f"line {line}: {error}"))
    return Row(number, line, value)
