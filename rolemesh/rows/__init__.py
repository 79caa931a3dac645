"""This package reads a file of inputs: JSON Lines, a JSON array, CSV, TSV or .xlsx.

A bad row carries its own error, and the other rows are still read. If it is unclear where the rows begin and end,
the whole file is refused, and the message gives the line, the cause and the fix.
"""

from rolemesh.rows.file import MAX_FILE_BYTES, MAX_ROWS, read_rows
from rolemesh.rows.row import Row

__all__ = ["MAX_FILE_BYTES", "MAX_ROWS", "Row", "read_rows"]
