"""This module finds a table's header line. The header alone decides the delimiter, whatever the cells below hold."""

import csv
import io
import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice

from rolemesh.rows.row import UnusableFile, excerpt
from rolemesh.rows.schema import RowSchema

NO_DELIMITER = "\x1f"
"""Stands in for the delimiter of a table of one column, whose cells may hold any of the usual ones."""

_DELIMITERS = ",;\t|"
_EXCEL_HINT = re.compile(r'\s*"?sep=([^"\n])"?[,;\t ]*\n', re.IGNORECASE)
_EMPTY_LINE = re.compile(r'[\s,;"]*')
LINES_SEARCHED = 30


@dataclass(frozen=True)
class Header:
    """The line of a table that names its columns."""

    line: int
    last_line: int
    """This is later than `line` when a quoted heading holds a line break."""
    delimiter: str
    """Empty for a worksheet."""
    names: list[str]
    """Spelled as in the schema, and without the empty columns at the end."""
    padded: bool
    """Whether a space follows the delimiter, as in `id, text`."""
    cell_count: int
    """The number of cells, including the empty ones at the end."""

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))


def find_header(text: str, schema: RowSchema) -> Header:
    hint = _EXCEL_HINT.match(text)
    delimiters = hint[1] if hint else _DELIMITERS
    skipped = hint[0].count("\n") if hint else 0
    filled = (
        number
        for number, line in enumerate(io.StringIO(text), 1)
        if number > skipped and not _EMPTY_LINE.fullmatch(line)
    )
    numbers = list(islice(filled, LINES_SEARCHED))
    if not numbers:
        raise UnusableFile("the file has only empty cells. Add a header line and rows")
    lines = list(islice(io.StringIO(text), numbers[-1] + LINES_SEARCHED))
    readings = [_readings(lines, number, delimiters, schema) for number in numbers]
    header = _choose(readings, schema)
    _check_quotes(header, lines)
    _check_names(header)
    return header


def find_sheet_header(rows: list[tuple[int, list[str]]], schema: RowSchema) -> Header:
    """`rows` are the first of a worksheet that are not blank, each with its number."""
    if not rows:
        raise UnusableFile("the sheet has only empty cells. Add a header line and rows")
    readings = [[Header(line, line, "", _names(cells, schema), False, len(cells))] for line, cells in rows]
    header = _choose(readings, schema)
    _check_names(header)
    return header


def _choose(readings: list[list[Header]], schema: RowSchema) -> Header:
    """`readings` has, for each of the first lines, the ways to read it as a header."""
    best = [ways[0] for ways in readings]
    header = _named_by_schema(best, schema)
    if header is None:
        start = _count_titles(best)
        header = best[start]
        _check_required(header, schema)
        _check_delimiter(readings[start])
        _check_not_title(header, best[start + 1 :])
    return header


def _names(cells: list[str], schema: RowSchema) -> list[str]:
    names = [schema.column_name(cell) for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _count_titles(lines: list[Header]) -> int:
    """How many lines stand above the table, where that is plain without knowing the name of any column.

    They are comments that start with `#`, or titles as a spreadsheet saves them: narrower than the table, filled up
    with empty cells, and with a blank row below.
    """
    widest = max(line.width for line in lines)
    for count in range(len(lines) - 2, 0, -1):
        above = lines[:count]
        header = lines[count]
        if header.width < widest or any(line.width >= widest for line in above):
            continue
        are_comments = all(line.names and line.names[0].startswith("# ") for line in above)
        are_filled_up = all(line.cell_count == header.cell_count for line in above)
        if are_comments or (are_filled_up and header.line > above[-1].last_line + 1):
            return count
    return 0


def _readings(lines: list[str], number: int, delimiters: str, schema: RowSchema) -> list[Header]:
    """Read one line as a header with each delimiter. The most likely reading comes first."""
    found = []
    for delimiter in NO_DELIMITER + delimiters:
        reader = csv.reader(lines[number - 1 :], delimiter=delimiter, skipinitialspace=True)
        cells = next(reader)
        if len(cells) > 1 or delimiter == NO_DELIMITER:
            padded = f"{delimiter} " in lines[number - 1]
            last_line = number + reader.line_num - 1
            found.append(Header(number, last_line, delimiter, _names(cells, schema), padded, len(cells)))
    return sorted(found, key=lambda h: (-_known_count(h, schema), -h.width, h.delimiter == NO_DELIMITER))


def _known_count(header: Header, schema: RowSchema) -> int:
    return len(schema.columns.keys() & header.names)


def _named_by_schema(lines: list[Header], schema: RowSchema) -> Header | None:
    """Find the line that names the most of the schema's columns, provided that only titles are above it."""
    for index, header in sorted(enumerate(lines), key=lambda pair: -_known_count(pair[1], schema)):
        if _known_count(header, schema) and set(schema.required) <= set(header.names):
            above = lines[:index]
            narrower = all(title.width < max(header.width, 2) for title in above)
            # Otherwise this could be a row of data with a cell that happens to be a column's name.
            if narrower or header.line > above[-1].last_line + 1 or _known_count(header, schema) > 1:
                return header
    return None


def _check_required(header: Header, schema: RowSchema) -> None:
    if missing := [name for name in schema.required if name not in header.names]:
        found = ", ".join(map(excerpt, header.names[:20]))
        raise UnusableFile(
            f"no column is named {' or '.join(map(repr, missing))}; this line has {found}. "
            "Start the file with a header line that names the required columns",
            header.line,
        )


def _check_delimiter(readings: list[Header]) -> None:
    first, *others = readings
    if others and others[0].width == first.width > 1:
        raise UnusableFile(
            f"the header could be split at {first.delimiter!r} or at {others[0].delimiter!r}. "
            "Name the delimiter on a first line such as sep=;",
            first.line,
        )


def _check_not_title(header: Header, below: list[Header]) -> None:
    """Refuse a header with fewer columns than most lines below it, because it is probably a title."""
    layouts = [(line.delimiter, len(line.names)) for line in below if line.width > 1]
    if not layouts:
        return
    (delimiter, width), count = Counter(layouts).most_common(1)[0]
    if width > len(header.names) and count >= max(2, len(below) / 2):
        separated = f" that {delimiter!r} separates" if delimiter else ""
        raise UnusableFile(
            f"this looks like a title: it has fewer columns than the {width}{separated} below it. "
            "Remove it, or name the columns in the input schema",
            header.line,
        )


def _check_quotes(header: Header, lines: list[str]) -> None:
    own = lines[header.line - 1 : header.last_line]
    if len(own) > 1:
        try:
            next(csv.reader(own, delimiter=header.delimiter, skipinitialspace=True, strict=True))
        except csv.Error:
            raise UnusableFile("a quote in the header is not closed. Close it", header.line) from None


def _check_names(header: Header) -> None:
    if not header.names:
        raise UnusableFile("the header names no column. Start the table with the names of its columns", header.line)
    name, count = Counter(filter(None, header.names)).most_common(1)[0]
    if count > 1:
        raise UnusableFile(f"{count} columns are named {excerpt(name)}. Give each its own name", header.line)
