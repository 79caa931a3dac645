"""This module turns each record under the header of a CSV file or a worksheet into a row, which is one object."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from rolemesh.rows.cells.reader import CellReader
from rolemesh.rows.cells.sheet_cell import SheetCell
from rolemesh.rows.row import ParsedRow, UnusableFile
from rolemesh.rows.schema import Column, RowSchema
from rolemesh.rows.tables.header import Header
from rolemesh.rows.tables.totals import is_units_row, looks_like_totals
from rolemesh_protocol.errors import InvalidInput

_ANY = Column()


@dataclass(frozen=True, slots=True)
class TableRecord:
    """One row of a table, before its cells are converted."""

    line: int
    cells: list[str]
    typed: Mapping[int, SheetCell] | None = None
    """A worksheet's cells that hold something other than text, by position."""
    error: InvalidInput | None = None

    @property
    def is_blank(self) -> bool:
        return not (self.error or self.typed or any(map(str.strip, self.cells)))


def table_rows(header: Header, records: list[TableRecord], schema: RowSchema) -> Iterator[ParsedRow]:
    records = [record for record in records if not _repeats_header(record.cells, header, schema)]
    _check_unnamed_columns(header, records)
    rows = [record.cells for record in records]
    refused = {}
    if is_units_row(rows):
        refused[records[0].line] = "this may be a row of units, or one that lacks its values. Remove it or fill it in"
    if looks_like_totals(rows):
        refused[records[-1].line] = "this may be a row of totals. Remove it or, if it is data, move it up"

    def texts(name: str) -> Iterator[str]:
        if name in header.names:
            at = header.names.index(name)
            yield from (each.cells[at] for each in records if at < len(each.cells) and at not in (each.typed or ()))

    reader = CellReader(texts, schema.columns, header.delimiter)
    for record in records:
        if record.line in refused:
            yield record.line, InvalidInput(refused[record.line])
            continue
        try:
            yield record.line, record.error or _value(record, header, schema, reader)
        except InvalidInput as error:
            yield record.line, error


def _repeats_header(cells: list[str], header: Header, schema: RowSchema) -> bool:
    """Files that were joined end to end each bring their header."""
    return len(cells) >= len(header.names) > 1 and all(
        schema.column_name(cell.lstrip("\ufeff")) == name for cell, name in zip(cells, header.names, strict=False)
    )


def _check_unnamed_columns(header: Header, records: list[TableRecord]) -> None:
    """A column needs a name unless it is empty, as a margin or a gap in a worksheet is."""
    for at, name in enumerate(header.names):
        if not name and any(at < len(record.cells) and record.cells[at].strip() for record in records):
            raise UnusableFile(f"column {at + 1} has no name in the header. Name it or remove it", header.line)


def _value(record: TableRecord, header: Header, schema: RowSchema, reader: CellReader) -> dict[str, Any]:
    cells = record.cells
    width = len(header.names)
    if any(map(str.strip, cells[width:])):
        quote = f"Put quotes around a cell that holds {header.delimiter!r}"
        fix = quote if header.delimiter else "Name the other columns or clear them"
        raise InvalidInput(f"the row has {len(cells)} cells, and the header names {width}. {fix}")
    absent = header.names[len(cells) :]
    if header.delimiter and (missing := [name for name in absent if name in schema.required]):
        raise InvalidInput(
            f"the row ends before the column {missing[0]!r}. Separate its cells with {header.delimiter!r}"
        )
    value: dict[str, Any] = {}
    for at, (name, text) in enumerate(zip(header.names, cells + [""] * len(absent), strict=False)):
        if not name:
            continue
        column = schema.columns.get(name, _ANY)
        if record.typed and at in record.typed:
            value[name] = record.typed[at].read(name, column, reader)
        elif text.strip():
            value[name] = reader.read(name, column, text)
        elif column.takes_blank(text):
            value[name] = text
    return value
