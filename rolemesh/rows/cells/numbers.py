"""This module parses numbers as people and spreadsheets write them, such as `1.250,50`, `(12)` and `$1,200`."""

import re
from dataclasses import dataclass
from decimal import Decimal

POINT = "."
COMMA = ","

_MAX_LENGTH = 4000
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_PLAIN_CHARACTERS = _FULL_WIDTH | str.maketrans("\u2212\u2019\u00a0\u2009\u202f", "-'   ")
_UNIT = r"[^\d\s.,+()#-]*"
_PARTS = re.compile(
    rf"(?P<sign>[+-]?)(?P<prefix>{_UNIT}) *(?P<inner_sign>[+(-]?)"
    r"(?P<digits>[.,]?[0-9](?:[0-9., ']*[0-9])?\.?)(?P<exponent>[eE][+-]?[0-9]{1,3})?"
    rf"(?P<last_sign>[)-]?) *(?P<suffix>{_UNIT})"
)
_SIGNS = {"": "", "+": "", "-": "-", "()": "-"}
_THOUSANDS = r"[1-9][0-9]{{0,2}}(?P<separator>[{} '])(?:[0-9]{{3}}(?P=separator))*[0-9]{{3}}"
_LAKHS = r"[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}"
_DIGITS_BY_DECIMAL_MARK = {
    POINT: re.compile(rf"(?P<whole>[0-9]*|{_THOUSANDS.format(COMMA)}|{_LAKHS})(?:\.(?P<fraction>[0-9]*))?"),
    COMMA: re.compile(rf"(?P<whole>[0-9]+|{_THOUSANDS.format(POINT)})(?:,(?P<fraction>[0-9]+))?"),
}


@dataclass(frozen=True, slots=True)
class WrittenNumber:
    """The values that a text can have as a number. `1,234` has two, and `1,5` has one."""

    readings: dict[str, Decimal]
    """The value under each decimal mark that fits the text."""
    unit: str
    """The currency sign or unit beside the digits, if any."""
    has_exponent: bool


def parse_number(text: str) -> WrittenNumber | None:
    """Returns None if the text is not a number."""
    if len(text) > _MAX_LENGTH:
        return None
    text = text.strip() if text.isascii() else text.translate(_PLAIN_CHARACTERS).strip()
    if text.startswith("(") and text.endswith(")"):  # Accountants put negative amounts in brackets.
        text = "-" + text[1:-1]
    parts = _PARTS.fullmatch(text)
    if parts is None:
        return None
    sign = _SIGNS.get(parts["sign"] + parts["inner_sign"] + parts["last_sign"])
    if sign is None:
        return None
    exponent = parts["exponent"] or ""
    readings = {}
    for mark, pattern in _DIGITS_BY_DECIMAL_MARK.items():
        digits = pattern.fullmatch(parts["digits"])
        if digits is None:
            continue
        whole = digits["whole"] or "0"
        if whole.isdigit() or not exponent:
            whole = "".join(filter(str.isdigit, whole))
            readings[mark] = Decimal(f"{sign}{whole}.{digits['fraction'] or ''}{exponent}")
    return WrittenNumber(readings, parts["prefix"] + parts["suffix"], bool(exponent)) if readings else None
