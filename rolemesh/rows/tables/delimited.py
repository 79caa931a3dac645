"""This module splits CSV and TSV text into a header and records."""

import csv
import io
from collections.abc import Iterator
from itertools import islice, tee

from rolemesh.rows.row import UnusableFile
from rolemesh.rows.schema import RowSchema
from rolemesh.rows.tables.header import NO_DELIMITER, Header, find_header
from rolemesh.rows.tables.records import TableRecord
from rolemesh_protocol.errors import InvalidInput

_QUOTE_FIX = 'Put quotes around the whole cell, and write a quote inside it as ""'


def read_delimited(text: str, schema: RowSchema) -> tuple[Header, Iterator[TableRecord]]:
    # This limit applies to the whole process, so it is never lowered.
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    header = find_header(text, schema)
    return header, (record for record in _records(text, header) if not record.is_blank)


def _records(text: str, header: Header) -> Iterator[TableRecord]:
    source, copy = tee(islice(io.StringIO(text.rstrip("\n")), header.last_line, None))
    reader = csv.reader(source, delimiter=header.delimiter, skipinitialspace=header.padded, strict=True)
    while True:
        lines_before = reader.line_num
        line = header.last_line + lines_before + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            if (last := header.last_line + reader.line_num) > line:
                message = f"a quote is not properly closed, and swallows the rows down to line {last}"
                raise UnusableFile(f"{message}. {_QUOTE_FIX}", line) from None
            next(copy)
            yield TableRecord(
                line, [], error=InvalidInput(f"a quote is not closed at the end of its cell. {_QUOTE_FIX}")
            )
        else:
            written = "".join(islice(copy, reader.line_num - lines_before))
            cells = list(_trimmed(cells, written, header.padded))
            yield TableRecord(line, [NO_DELIMITER.join(cells)] if header.delimiter == NO_DELIMITER else cells)


def _trimmed(cells: list[str], written: str, padded: bool) -> Iterator[str]:
    """Spaces around a cell count only inside quotes. `written` is the record as it stands in the file."""
    position = 0
    for cell in cells:
        while padded and written.startswith(" ", position):
            position += 1
        is_quoted = written.startswith('"', position)
        yield cell if is_quoted else cell.strip(" ")
        position += len(cell) + 1
        if is_quoted:
            position += cell.count('"') + 2
