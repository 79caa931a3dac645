"""This module reads the table in an .xlsx workbook as a header and records."""

import io
import zlib
from collections.abc import Iterator
from datetime import date, time, timedelta
from itertools import islice
from typing import Any
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile, ZipFile

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, CellError, SheetTypeEnum, SheetVisibleEnum

from rolemesh.rows.cells.sheet_cell import SheetCell
from rolemesh.rows.row import UnusableFile
from rolemesh.rows.schema import RowSchema
from rolemesh.rows.tables.header import LINES_SEARCHED, Header, find_sheet_header
from rolemesh.rows.tables.records import TableRecord
from rolemesh.rows.tables.sheet_xml import CellDetails, read_details
from rolemesh_protocol.bounds import MIB
from rolemesh_protocol.errors import Code
from rolemesh_protocol.wording import listing

MAX_CELLS = 20_000_000
"""The rectangle around a sheet's values is held in memory whole, with its empty cells."""

_FIRST_RELIABLE_DAY = date(1900, 3, 1)
"""Spreadsheets disagree about the days before this one, as Excel takes 1900 for a leap year."""

_DAMAGED = (CalamineError, BadZipFile, zlib.error, EOFError, ParseError, KeyError, ValueError, RuntimeError)
_NO_DETAILS = CellDetails()
_FAR_CELLS_FIX = "Clear the cells that lie far outside the table"
_UNCALCULATED = SheetCell(None, problem="holds a formula with no saved result. Open the file and save it again")
_MERGED = SheetCell(None, problem="is merged with another cell. Unmerge them, and give each its own value")
_TOO_EARLY = SheetCell(None, problem="holds a negative time, or a date before March 1900. Enter it as text")


def read_workbook(
    data: bytes, schema: RowSchema, sheet_name: str | None, *, max_bytes: int, max_rows: int, max_cells: int = MAX_CELLS
) -> tuple[Header, list[TableRecord]]:
    """Read the named sheet, or else the only one that holds a table with the schema's columns."""
    try:
        archive = ZipFile(io.BytesIO(data))
        if sum(part.file_size for part in archive.infolist()) > max_bytes:
            message = f"the workbook unpacks to more than the limit of {max_bytes // MIB} MiB. Split it"
            raise UnusableFile(message, code=Code.TOO_LARGE)
        if broken := archive.testzip():
            raise BadZipFile(f"{broken} is damaged")
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        sheet = _choose_sheet(book, schema, sheet_name, max_cells)
        header = find_sheet_header(_first_rows(sheet), schema)
        if sheet.end and sheet.end[0] + 1 - header.line > max_rows:
            message = f"the sheet has more than the limit of {max_rows:,} rows. Split it. {_FAR_CELLS_FIX}"
            raise UnusableFile(message, code=Code.TOO_LARGE)
        return header, list(_records(sheet, header, read_details(archive, sheet.name)))
    except UnusableFile:
        raise
    except _DAMAGED as error:
        raise UnusableFile(f"this cannot be read as .xlsx ({error}). Save it again as .xlsx or CSV") from None


def _choose_sheet(book: CalamineWorkbook, schema: RowSchema, name: str | None, max_cells: int) -> CalamineSheet:
    if name is not None:
        if name not in book.sheet_names:
            raise UnusableFile(f"there is no sheet {name!r}. Give --sheet one of {listing(book.sheet_names)}")
        return _load(book, name, max_cells)
    visible = [
        each.name
        for each in book.sheets_metadata
        if each.typ == SheetTypeEnum.WorkSheet and each.visible == SheetVisibleEnum.Visible
    ]
    filled = [sheet for name in visible if (sheet := _load(book, name, max_cells)).start is not None]
    if not filled:
        raise UnusableFile("the workbook has no visible sheet with values. Add a header line and rows")
    if len(filled) > 1:
        filled = [sheet for sheet in filled if _names_a_column(sheet, schema)] or filled
    if len(filled) > 1:
        names = listing([sheet.name for sheet in filled])
        raise UnusableFile(f"the rows could be on any of the sheets {names}. Choose one with --sheet")
    return filled[0]


def _load(book: CalamineWorkbook, name: str, max_cells: int) -> CalamineSheet:
    too_large = f"sheet {name!r} spans more than the limit of {max_cells:,} cells. {_FAR_CELLS_FIX}"
    try:
        sheet = book.get_sheet_by_name(name, load_merged_cells=True)
    except CalamineError as error:
        if "limit exceeded" in str(error):
            raise UnusableFile(too_large, code=Code.TOO_LARGE) from None
        raise
    if sheet.end and (sheet.end[0] + 1) * (sheet.end[1] + 1) > max_cells:
        raise UnusableFile(too_large, code=Code.TOO_LARGE)
    return sheet


def _names_a_column(sheet: CalamineSheet, schema: RowSchema) -> bool:
    """A sheet counts even if its header is faulty, so that its rows are never passed over in silence."""
    wanted = set(schema.required or schema.columns)
    return any(schema.column_name(cell) in wanted for _, cells in _first_rows(sheet) for cell in cells)


def _first_rows(sheet: CalamineSheet) -> list[tuple[int, list[str]]]:
    records = (_record(row, values, {}) for row, values in _rows(sheet))
    return list(islice(((each.line, each.cells) for each in records if not each.is_blank), LINES_SEARCHED))


def _rows(sheet: CalamineSheet) -> Iterator[tuple[int, list[Any]]]:
    """Each row that has a value, with its cells from column A. The library leaves out empty columns on the left."""
    if sheet.start is not None:
        margin = [""] * sheet.start[1]
        rows: Iterator[list[Any]] = sheet.iter_rows(preserve_errors=True)
        for row, values in enumerate(rows):
            if values.count("") < len(values):
                yield row, margin + values


def _records(sheet: CalamineSheet, header: Header, details: dict[int, dict[int, CellDetails]]) -> Iterator[TableRecord]:
    rows = dict(_rows(sheet))
    _mark_merged_cells(sheet, rows)
    for row in sorted(rows.keys() | details.keys()):
        if row >= header.line:
            values = rows.get(row, [])
            record = _record(row, values + [""] * (len(header.names) - len(values)), details.get(row, {}))
            if not record.is_blank:
                yield record


def _mark_merged_cells(sheet: CalamineSheet, rows: dict[int, list[Any]]) -> None:
    """Mark all but the first of merged cells as errors. Repeating the value would suit a name, but not an amount."""
    for (top, left), (bottom, right) in sheet.merged_cell_ranges:
        first = rows.get(top, [])
        if left >= len(first) or first[left] == "":
            continue
        for row in filter(rows.__contains__, range(top, bottom + 1)):
            start = left + 1 if row == top else left
            for column in range(start, min(right + 1, len(rows[row]))):
                rows[row][column] = _MERGED


def _record(row: int, values: list[Any], details: dict[int, CellDetails]) -> TableRecord:
    cells = []
    typed = {}
    for column, value in enumerate(values):
        cell = _cell(value, details.get(column, _NO_DETAILS))
        if isinstance(cell, SheetCell):
            typed[column] = cell
        cells.append(cell.text if isinstance(cell, SheetCell) else cell)
    return TableRecord(row + 1, cells, typed)


def _cell(value: Any, details: CellDetails) -> str | SheetCell:
    """A date or a time becomes its text in ISO 8601. Text of one line loses the spaces around it."""
    if details.is_uncalculated:
        return _UNCALCULATED
    if isinstance(value, str):
        return value.replace("\r\n", "\n") if "\n" in value else value.strip(" ")
    if isinstance(value, SheetCell):
        return value
    if isinstance(value, CellError):
        return SheetCell(None, problem=f"holds the error {value.value}. Correct its formula")
    if isinstance(value, bool | timedelta):
        return SheetCell(value)
    if isinstance(value, date | time):
        is_too_early = isinstance(value, date) and value.toordinal() < _FIRST_RELIABLE_DAY.toordinal()
        return _TOO_EARLY if is_too_early or details.is_negative else value.isoformat()
    return SheetCell(float(value), details.padding)
