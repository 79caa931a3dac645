"""This module converts a sheet's numbers, booleans and durations to their column's type, and refuses broken cells."""

import re
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from typing import Any

from rolemesh.rows.cells.reader import CellReader
from rolemesh.rows.schema import Column
from rolemesh_protocol.errors import InvalidInput

_DIGITS_KEPT = 15
"""A spreadsheet keeps this many digits of a number, and turns the rest into zeros."""

_AS_TEXT = "Format the column as text, and enter the value again"


@dataclass(frozen=True, slots=True)
class SheetCell:
    """A worksheet's cell that holds something other than text or a date."""

    value: bool | float | timedelta | None
    padding: str = ""
    """The cell's number format, if that shows leading zeros, as `00000` does."""
    problem: str = ""
    """Why the cell has no value, with the fix."""

    @property
    def text(self) -> str:
        value = self.value
        if value is None:
            return ""
        if isinstance(value, bool):
            return "TRUE" if value else "FALSE"
        if isinstance(value, timedelta):
            return _duration(value, "{}:{:02}:{:0>2}")
        digits = f"{Decimal(f'{value:.{_DIGITS_KEPT}g}'):f}"
        return digits.zfill(len(self.padding)) if self._is_zero_filled else digits

    @property
    def _is_zero_filled(self) -> bool:
        return set(self.padding) == {"0"} and isinstance(self.value, float) and self.value.is_integer()

    def read(self, name: str, column: Column, reader: CellReader) -> Any:
        value = self.value
        if value is None:
            raise InvalidInput(f"column {name!r} {self.problem}")
        if isinstance(value, timedelta) and column.format == "duration":
            return _duration(value, "PT{}H{}M{}S")
        is_untyped = column == Column()
        if isinstance(value, bool) and (is_untyped or "boolean" in column.types):
            return value
        if isinstance(value, float):
            where = f"column {name!r} holds {self.text}"
            if abs(value) >= 10**_DIGITS_KEPT and "number" not in column.types:
                raise InvalidInput(f"{where}, but a spreadsheet keeps only {_DIGITS_KEPT} digits. {_AS_TEXT}")
            if self.padding and column.takes_text:
                if not self._is_zero_filled:
                    raise InvalidInput(f"{where}, which the sheet shows in the format {self.padding}. {_AS_TEXT}")
            elif is_untyped or "number" in column.types:
                return int(value) if value.is_integer() and abs(value) < 10**_DIGITS_KEPT else value
            elif "integer" in column.types and "." not in self.text:
                return int(self.text)
            elif "integer" in column.types and not column.takes_text:
                raise InvalidInput(f"{where}, which has a fraction. Round it")
        return reader.read(name, column, self.text)


def shows_leading_zeros(number_format: str) -> bool:
    """Whether a format such as `00000` or `000-00-0000` can show zeros that the stored number lacks."""
    without_literals = re.sub(r'"[^"]*"|\[[^]]*]|[\\_*].', "", number_format)
    return any(re.match(r"[^0#?.]*0[^0#?.Ee/]*[0#]", section) for section in without_literals.split(";"))


def _duration(value: timedelta, layout: str) -> str:
    minutes, rest = divmod(abs(value), timedelta(minutes=1))
    sign = "-" if value < timedelta(0) else ""
    return sign + layout.format(*divmod(minutes, 60), f"{rest.total_seconds():g}")
