"""Turns a cell's text into the type that the schema gives its column, and never guesses."""

import math
import re
from typing import Any

from rolemesh.rows.row import excerpt
from rolemesh_protocol.errors import InvalidInput
from rolemesh_protocol.jsonvalue import loads

_INTEGER = re.compile(r"([+-]?[0-9]{1,4000})(\.00?)?")
_NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")
_POINT_OR_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}\.[0-9]{3}")
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_WANTED = {
    "integer": "a whole number with no separators, such as 1234",
    "number": "a number with a decimal point and no other separators, such as 1234.5",
    "boolean": "true or false",
    "array": 'a JSON array, such as ["a", "b"]',
    "object": 'a JSON object, such as {"a": 1}',
}


def convert(cell: str, column: str, types: frozenset[str], delimiter: str) -> Any:
    where = f"column {column!r} holds {excerpt(cell)}"
    whole = _INTEGER.fullmatch(cell)
    if whole and ("integer" in types or ("number" in types and not whole[2])):
        return int(whole[1])
    if "number" in types and _NUMBER.fullmatch(cell) and math.isfinite(float(cell)):
        # Spreadsheets separate cells with semicolons in the countries where a point marks thousands.
        if delimiter == ";" and _POINT_OR_THOUSANDS.fullmatch(cell):
            raise InvalidInput(
                f"{where}, which is ambiguous in a file with semicolons. Write {cell.replace('.', '')} or {cell}0"
            )
        return float(cell)
    if "boolean" in types and cell.lower() in _BOOLEANS:
        return _BOOLEANS[cell.lower()]
    if {"[": "array", "{": "object"}.get(cell[0]) in types:
        try:
            return loads(cell)
        except InvalidInput as error:
            raise type(error)(f"{where}: {error}") from None
    wanted = " or ".join(words for name, words in _WANTED.items() if name in types)
    raise InvalidInput(f"{where}. Write {wanted}")
