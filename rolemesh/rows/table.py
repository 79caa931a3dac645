"""Rows from CSV and TSV: one object for each record under the header."""

import csv
import io
from collections.abc import Iterator
from itertools import islice
from typing import Any

from rolemesh.rows.cell import convert
from rolemesh.rows.header import NO_DELIMITER, Header, find_header
from rolemesh.rows.row import Entry, Unusable
from rolemesh.rows.shape import Shape
from rolemesh_protocol.errors import InvalidInput

_QUOTE_FIX = 'Put quotes around the whole cell, and write a quote inside it as ""'


def table_entries(text: str, shape: Shape) -> Iterator[Entry]:
    # The limit is one for the whole process, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    header = find_header(text, shape)
    for line, cells in _records(text, header):
        if isinstance(cells, InvalidInput):
            yield line, cells
        elif cells and not _repeats_header(cells, header, shape):
            try:
                yield line, _value(cells, header, shape)
            except InvalidInput as error:
                yield line, error


def _records(text: str, header: Header) -> Iterator[tuple[int, list[str] | InvalidInput]]:
    """Each record's first line, and its cells: none when they are all blank."""
    lines = islice(io.StringIO(text.rstrip("\n")), header.last_line, None)
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=header.padded, strict=True)
    while True:
        line = header.last_line + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            if (last := header.last_line + reader.line_num) > line:
                message = f"a quote is not properly closed, and swallows the rows down to line {last}"
                raise Unusable(f"{message}. {_QUOTE_FIX}", line) from None
            yield line, InvalidInput(f"a quote is not closed at the end of its cell. {_QUOTE_FIX}")
        else:
            if header.delimiter == NO_DELIMITER:
                cells = [NO_DELIMITER.join(cells)]
            yield line, cells if any(map(str.strip, cells)) else []


def _repeats_header(cells: list[str], header: Header, shape: Shape) -> bool:
    """Files that were joined end to end each bring their header."""
    return len(cells) >= len(header.names) > 1 and all(
        shape.column_name(cell.lstrip("\ufeff")) == name for cell, name in zip(cells, header.names, strict=False)
    )


def _value(cells: list[str], header: Header, shape: Shape) -> dict[str, Any]:
    width = len(header.names)
    if any(map(str.strip, cells[width:])):
        raise InvalidInput(
            f"the row has {len(cells)} cells, and the header names {width}. "
            f"Put quotes around a cell that holds {header.delimiter!r}"
        )
    absent = header.names[len(cells) :]
    if missing := [name for name in absent if name in shape.required]:
        raise InvalidInput(
            f"the row ends before the column {missing[0]!r}. Separate its cells with {header.delimiter!r}"
        )
    value: dict[str, Any] = {}
    for name, cell in zip(header.names, cells + [""] * len(absent), strict=False):
        types = shape.columns.get(name)
        if not types or "string" in types:
            value[name] = cell
        elif cell.strip():
            value[name] = convert(cell.strip(), name, types, header.delimiter)
    return value
