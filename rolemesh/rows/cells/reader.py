"""This module converts a cell's text to the type that the schema gives its column. Ambiguous text is refused."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from datetime import date
from decimal import Decimal
from functools import cache
from typing import Any

from rolemesh.rows.cells.dates import DAY_FIRST, MONTH_FIRST, WrittenDate, parse_date
from rolemesh.rows.cells.numbers import COMMA, POINT, WrittenNumber, parse_number
from rolemesh.rows.row import excerpt
from rolemesh.rows.schema import Column
from rolemesh_protocol.errors import InvalidInput
from rolemesh_protocol.jsonvalue import loads

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_WANTED = {
    "integer": "a whole number, such as 1234",
    "number": "a number, such as 1234.5",
    "boolean": "true or false",
    "array": 'a JSON array, such as ["a", "b"]',
    "object": 'a JSON object, such as {"a": 1}',
}
_DATE_EXAMPLES = {"date": "2026-12-31", "date-time": "2026-12-31T09:30:00+01:00", "time": "09:30:00+01:00"}
_UNIT_SIGNS = {"percent": "%", "pct": "%", "%": "%", "usd": "$", "eur": "€", "gbp": "£"}
_ROUNDED_FROM = 10**11
"""Spreadsheets save a whole number of this size with an exponent, and drop its last digits."""


class AmbiguousCell(InvalidInput):
    """A cell's text has several readings, and the rest of the file does not say which is meant."""


class CellReader:
    """Converts the cells of one file.

    `1,234` and `01/02/2026` can each be read in two ways. If the unambiguous cells of the file all use one convention,
    that convention decides. Those cells are examined only when an ambiguous cell is found.
    """

    def __init__(self, texts: Callable[[str], Iterable[str]], columns: Mapping[str, Column], delimiter: str) -> None:
        """`texts` gives all the text cells of a column. `delimiter` is the table's, and empty for a worksheet."""
        self._texts = texts
        self._columns = columns
        self._delimiter = delimiter
        self._decimal_marks = cache(self._find_decimal_marks)
        self._units = cache(self._find_units)
        self._date_orders = cache(self._find_date_orders)

    def read(self, name: str, column: Column, text: str) -> Any:
        """Convert text that is not blank. Raises InvalidInput with the column, the text, the cause and the fix."""
        try:
            if column.takes_text:
                return self._text(name, column, text)
            return self._value(name, column.types, text.strip())
        except InvalidInput as error:
            raise type(error)(f"column {name!r} holds {excerpt(text.strip())}, {error}") from None

    def _text(self, name: str, column: Column, text: str) -> str:
        if column.choices and text not in column.choices:
            alike = [choice for choice in column.choices if _fold(choice) == _fold(text)]
            return alike[0] if len(alike) == 1 else text
        if column.format in _DATE_EXAMPLES:
            return self._date_or_time(name, column.format, text.strip())
        return text.strip() if column.format else text

    def _value(self, name: str, types: frozenset[str], text: str) -> Any:
        if types & {"integer", "number"} and (written := parse_number(text)):
            return self._number(name, types, text, written)
        if "boolean" in types and text.lower() in _BOOLEANS:
            return _BOOLEANS[text.lower()]
        if {"[": "array", "{": "object"}.get(text[0]) in types:
            try:
                return loads(text)
            except InvalidInput as error:
                raise type(error)(f"which cannot be read: {error}") from None
        wanted = " or ".join(words for kind, words in _WANTED.items() if kind in types)
        raise InvalidInput(f"which is not of the column's type. Write {wanted}")

    def _number(self, name: str, types: frozenset[str], text: str, written: WrittenNumber) -> int | float:
        if written.unit and not self._is_unit_of(name, written.unit):
            raise AmbiguousCell(f"and without {written.unit!r} it could mean something else. Write the number alone")
        value, *others = set(written.readings.values())
        if others:
            value = self._choose_number(name, types, text, written)
        is_whole = value == value.to_integral_value()
        is_rounded = written.has_exponent and abs(value) >= _ROUNDED_FROM
        has_only_digits = not written.has_exponent and value.as_tuple().exponent == 0
        if has_only_digits or ("integer" in types and is_whole and not is_rounded):
            return int(value)
        if "number" not in types:
            cause = "may have lost its last digits. Write all of them" if is_whole else "has a fraction. Round it"
            raise InvalidInput(f"which {cause}")
        if not math.isfinite(float(value)):
            raise InvalidInput("which is too large for a number. Correct it")
        return float(value)

    def _choose_number(self, name: str, types: frozenset[str], text: str, written: WrittenNumber) -> Decimal:
        """Choose between the readings of a number such as `1.234` or `1,234`."""
        marks = self._decimal_marks(name) or self._decimal_marks(None)
        has_point = POINT in text
        if has_point and marks == {COMMA} and self._delimiter == ",":
            marks = {POINT, COMMA}  # The delimiter suggests a decimal point, and the other cells a decimal comma.
        # Semicolons separate cells in the countries that have a decimal comma, and a worksheet may come from anywhere.
        if not marks and self._delimiter not in (";", ""):
            fits_the_type = has_point == ("number" in types)
            marks = {POINT} if fits_the_type else marks
        if len(marks) == 1:
            return written.readings[next(iter(marks))]
        small, large = sorted(written.readings.values(), key=abs)
        fix = f"{small}0" if small % 1 else int(small)
        raise AmbiguousCell(f"in which the separator may mark thousands or decimals. Write {large} or {fix}")

    def _is_unit_of(self, name: str, unit: str) -> bool:
        """Whether the column's name ends in the unit, or else all its numbers have this currency sign."""
        words = re.findall(r"[^\W_]+|%", name.lower())
        last = words[-1] if len(words) > 1 else ""
        if last in _UNIT_SIGNS or last == unit.lower():
            return unit.lower() in (last, _UNIT_SIGNS.get(last))
        return len(unit) == 1 and unicodedata.category(unit) == "Sc" and self._units(name) == {unit}

    def _date_or_time(self, name: str, format: str, text: str) -> str:
        example = _DATE_EXAMPLES[format]
        written = parse_date(text)
        if written is None and re.fullmatch(r"[0-9]{5}([.,][0-9]+)?", text):
            cause = "which may be a spreadsheet's count of days, from 1900 or from 1904"
            raise AmbiguousCell(f"{cause}. Format the cell as a date, or write it like {example}")
        if written is None and re.fullmatch(r"([0-9]{1,2}[./-]){2}[0-9]{2}", text):
            raise AmbiguousCell(f"which does not say its century. Write it like {example}")
        if written is None or bool(written.readings) == (format == "time"):
            kind = "a time" if format == "time" else "a date"
            raise InvalidInput(f"which is not {kind}. Write it like {example}")
        if format == "date":
            if written.time.strip("0:."):
                raise InvalidInput(f"and its time would be lost. Write the date alone, like {example}")
            return self._choose_date(name, text, written).isoformat()
        day = "" if format == "time" else f"{self._choose_date(name, text, written)}T"
        return day + (written.time or "00:00:00") + written.zone

    def _choose_date(self, name: str, text: str, written: WrittenDate) -> date:
        day, *others = set(written.readings.values())
        if not others:
            return day
        orders = self._date_orders(name)
        if not orders and self._delimiter == ";" and re.match(r"[0-9]+\.", text):
            orders = {DAY_FIRST}  # The countries that use both semicolons and such dates all put the day first.
        if len(orders) == 1:
            return written.readings[next(iter(orders))]
        choices = f"{written.readings[DAY_FIRST]} or {written.readings[MONTH_FIRST]}"
        raise AmbiguousCell(f"in which the day or the month may come first. Write {choices}")

    def _find_decimal_marks(self, name: str | None) -> set[str]:
        """The decimal marks that a column's numbers prove, or with None those of all the numeric columns."""
        if name is None:
            numeric = [other for other, column in self._columns.items() if column.takes_numbers]
            return {mark for other in numeric for mark in self._decimal_marks(other)}
        numbers = filter(None, map(parse_number, self._texts(name)))
        return {mark for number in numbers if len(number.readings) == 1 for mark in number.readings}

    def _find_units(self, name: str) -> set[str]:
        return {number.unit for number in map(parse_number, self._texts(name)) if number}

    def _find_date_orders(self, name: str) -> set[str]:
        dates = filter(None, map(parse_date, self._texts(name)))
        return {order for written in dates if len(written.readings) == 1 for order in written.readings}


def _fold(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().strip().removesuffix(".")
