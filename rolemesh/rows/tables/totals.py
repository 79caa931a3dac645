"""This module recognises rows of a table that may not be data: totals at its end, and units under its header."""

import re

from rolemesh.rows.cells.numbers import parse_number

_TOTAL = re.compile(
    r"((grand |sub-?)?total(s|e|en)?|totaal|sum(me|ma)?|gesamt(summe|ergebnis)?|итого|[合总總][计計]):?", re.IGNORECASE
)
_MAX_UNIT_LENGTH = 10
_ROWS_SAMPLED = 100


def looks_like_totals(rows: list[list[str]]) -> bool:
    """Whether the last row holds a word such as "Total", and otherwise only numbers."""
    if len(rows) < 2:
        return False
    filled = [cell.strip() for cell in rows[-1] if cell.strip()]
    return len(filled) > 1 and bool(_TOTAL.fullmatch(filled[0])) and all(map(parse_number, filled[1:]))


def is_units_row(rows: list[list[str]]) -> bool:
    """Whether the first row has only short words, over columns of numbers, and is blank over the other columns."""
    if len(rows) < 3:
        return False
    first, *below = rows[:_ROWS_SAMPLED]
    filled = {at: cell.strip() for at, cell in enumerate(first) if cell.strip()}
    if not filled or any(len(cell) > _MAX_UNIT_LENGTH or parse_number(cell) for cell in filled.values()):
        return False
    if not any(_column(below, at) for at in range(len(below[0])) if at not in filled):
        return False
    return all((cells := _column(below, at)) and all(map(_is_bare_number, cells)) for at in filled)


def _is_bare_number(cell: str) -> bool:
    number = parse_number(cell)
    return number is not None and not number.unit


def _column(rows: list[list[str]], at: int) -> list[str]:
    return [row[at] for row in rows if at < len(row) and row[at].strip()]
