"""Finds a table's header line. It alone decides the delimiter, whatever the cells below it hold."""

import csv
import io
import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice

from rolemesh.rows.row import Unusable, excerpt
from rolemesh.rows.shape import Shape

NO_DELIMITER = "\x1f"
"""Stands in for the delimiter of a table of one column, whose cells may hold any of the usual ones."""

_DELIMITERS = ",;\t|"
_EXCEL_HINT = re.compile(r'\s*"?sep=([^"\n])"?[,;\t ]*\n', re.IGNORECASE)
_EMPTY_LINE = re.compile(r'[\s,;"]*')
_LINES_SEARCHED = 30


@dataclass(frozen=True)
class Header:
    line: int
    last_line: int
    """Later than `line` when a quoted heading holds a line break."""
    delimiter: str
    names: list[str]
    """Spelled as in the schema, and without the empty columns at the end."""
    padded: bool
    """Whether a space follows the delimiter, as in `id, text`."""

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))


def find_header(text: str, shape: Shape) -> Header:
    hint = _EXCEL_HINT.match(text)
    delimiters = hint[1] if hint else _DELIMITERS
    skipped = hint[0].count("\n") if hint else 0
    filled = (
        number
        for number, line in enumerate(io.StringIO(text), 1)
        if number > skipped and not _EMPTY_LINE.fullmatch(line)
    )
    numbers = list(islice(filled, _LINES_SEARCHED))
    if not numbers:
        raise Unusable("the file has only empty cells. Add a header line and rows")
    lines = list(islice(io.StringIO(text), numbers[-1] + _LINES_SEARCHED))
    readings = [_readings(lines, number, delimiters, shape) for number in numbers]
    best = [ways[0] for ways in readings]

    header = _named_by_schema(best, shape)
    if header is None:
        header = best[0]
        _check_required(header, shape)
        _check_delimiter(readings[0])
        _check_not_title(header, best[1:])
    _check_quotes(header, lines)
    _check_names(header)
    return header


def _readings(lines: list[str], number: int, delimiters: str, shape: Shape) -> list[Header]:
    """A line read as a header with each delimiter, the likeliest first."""
    found = []
    for delimiter in NO_DELIMITER + delimiters:
        reader = csv.reader(lines[number - 1 :], delimiter=delimiter, skipinitialspace=True)
        cells = next(reader)
        if len(cells) > 1 or delimiter == NO_DELIMITER:
            names = [shape.column_name(cell) for cell in cells]
            while names and not names[-1]:
                names.pop()
            padded = f"{delimiter} " in lines[number - 1]
            found.append(Header(number, number + reader.line_num - 1, delimiter, names, padded))
    return sorted(found, key=lambda h: (-_known(h, shape), -h.width, h.delimiter == NO_DELIMITER))


def _known(header: Header, shape: Shape) -> int:
    return len(shape.columns.keys() & header.names)


def _named_by_schema(lines: list[Header], shape: Shape) -> Header | None:
    """The line that names most of the schema's columns, provided that only titles are above it."""
    for index, header in sorted(enumerate(lines), key=lambda pair: -_known(pair[1], shape)):
        if _known(header, shape) and set(shape.required) <= set(header.names):
            above = lines[:index]
            narrower = all(title.width < max(header.width, 2) for title in above)
            # Otherwise this could be a row of data with a cell that happens to be a column's name.
            if narrower or header.line > above[-1].last_line + 1 or _known(header, shape) > 1:
                return header
    return None


def _check_required(header: Header, shape: Shape) -> None:
    if missing := [name for name in shape.required if name not in header.names]:
        found = ", ".join(map(excerpt, header.names[:20]))
        raise Unusable(
            f"no column is named {' or '.join(map(repr, missing))}; this line has {found}. "
            "Start the file with a header line that names the required columns",
            header.line,
        )


def _check_delimiter(readings: list[Header]) -> None:
    first, *others = readings
    if others and others[0].width == first.width > 1:
        raise Unusable(
            f"the header could be split at {first.delimiter!r} or at {others[0].delimiter!r}. "
            "Name the delimiter on a first line such as sep=;",
            first.line,
        )


def _check_not_title(header: Header, below: list[Header]) -> None:
    """With no known name to go by, a title over a table looks like the header of too few columns."""
    layouts = [(line.delimiter, len(line.names)) for line in below if line.width > 1]
    if not layouts:
        return
    (delimiter, width), count = Counter(layouts).most_common(1)[0]
    if width > len(header.names) and count >= max(2, len(below) / 2):
        raise Unusable(
            f"this looks like a title: it has fewer columns than the {width} that {delimiter!r} separates "
            "below it. Remove it, or name the columns in the input schema",
            header.line,
        )


def _check_quotes(header: Header, lines: list[str]) -> None:
    own = lines[header.line - 1 : header.last_line]
    if len(own) > 1:
        try:
            next(csv.reader(own, delimiter=header.delimiter, skipinitialspace=True, strict=True))
        except csv.Error:
            raise Unusable("a quote in the header is not closed. Close it", header.line) from None


def _check_names(header: Header) -> None:
    if "" in header.names or not header.names:
        column = [*header.names, ""].index("") + 1
        raise Unusable(f"column {column} has no name in the header. Name it or remove it", header.line)
    name, count = Counter(header.names).most_common(1)[0]
    if count > 1:
        raise Unusable(f"{count} columns are named {excerpt(name)}. Give each its own name", header.line)
