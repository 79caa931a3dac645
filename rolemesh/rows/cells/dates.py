"""This module parses dates and times as people and spreadsheets write them: `31.12.2026`, `Dec 31, 2026 9:30 PM`."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import date

DAY_FIRST = "day first"
MONTH_FIRST = "month first"

_MAX_LENGTH = 100
_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {name[:length]: number for number, name in enumerate(_MONTHS.split(), 1) for length in (3, 4, 9)}
_YEAR = r"(?P<year>[0-9]{4})"
_MONTH = r"(?P<month>[0-9]{1,2})"
_MONTH_NAME = r"(?P<month>[a-z]{3,9})\.?"
_DAY = r"(?P<day>[0-9]{1,2})"
_GAP = r"[./-] ?"
_EITHER_ORDER = (DAY_FIRST, MONTH_FIRST)
_LAYOUTS = [
    (re.compile(rf"{_YEAR}{_GAP}{_MONTH}{_GAP}{_DAY}\.?"), _EITHER_ORDER),
    (re.compile(rf"{_YEAR}(?P<month>[0-9]{{2}})(?P<day>[0-9]{{2}})"), _EITHER_ORDER),
    (re.compile(rf"{_YEAR}年{_MONTH}月{_DAY}日"), _EITHER_ORDER),
    (re.compile(rf"{_DAY}(?:st|nd|rd|th|\.)?[ /-]{_MONTH_NAME},?[ /-]{_YEAR}"), _EITHER_ORDER),
    (re.compile(rf"{_MONTH_NAME} {_DAY}(?:st|nd|rd|th)?,? {_YEAR}"), _EITHER_ORDER),
    (re.compile(rf"{_DAY}{_GAP}{_MONTH}{_GAP}{_YEAR}"), (DAY_FIRST,)),
    (re.compile(rf"{_MONTH}{_GAP}{_DAY}{_GAP}{_YEAR}"), (MONTH_FIRST,)),
]
_TIME = re.compile(
    r"(?:^|t|,? )(?P<hour>[01]?[0-9]|2[0-3]):(?P<minute>[0-5][0-9])(?::(?P<second>(?:[0-5][0-9]|60)(?:[.,][0-9]+)?))?"
    r" ?(?P<half>[ap]m)? ?(?:(?P<utc>z|utc|gmt)|(?P<zone_hour>[+-][0-9]{2})(?::?(?P<zone_minute>[0-9]{2}))?)?$"
)


@dataclass(frozen=True, slots=True)
class WrittenDate:
    """The date, time and time zone in a text. Each may be missing."""

    readings: dict[str, date]
    """The date under each order of day and month that fits the text. `01/02/2026` has two different ones."""
    time: str = ""
    """As in RFC 3339, such as `09:30:00`."""
    zone: str = ""
    """As in RFC 3339, such as `Z` or `+01:00`."""


def parse_date(text: str) -> WrittenDate | None:
    """Returns None if the text is neither a date nor a time. A year needs four digits."""
    if len(text) > _MAX_LENGTH:
        return None
    text = " ".join(text.lower().split())
    clock = _TIME.search(text)
    day = text[: clock.start()] if clock else text
    readings = _readings(day)
    if clock is None:
        return WrittenDate(readings) if readings else None
    hour = int(clock["hour"])
    if (day and not readings) or (clock["half"] and not 1 <= hour <= 12):
        return None
    if clock["half"]:
        hour = hour % 12 + (12 if clock["half"] == "pm" else 0)
    second = (clock["second"] or "00").replace(",", ".")
    offset = f"{clock['zone_hour']}:{clock['zone_minute'] or '00'}" if clock["zone_hour"] else ""
    zone = "Z" if clock["utc"] or offset == "+00:00" else offset
    return WrittenDate(readings, f"{hour:02}:{clock['minute']}:{second}", zone)


def _readings(text: str) -> dict[str, date]:
    readings: dict[str, date] = {}
    for layout, orders in _LAYOUTS:
        if parts := layout.fullmatch(text):
            with suppress(ValueError):  # There is no such month or day.
                month = _MONTH_NUMBERS.get(parts["month"]) or int(parts["month"])
                readings |= dict.fromkeys(orders, date(int(parts["year"]), month, int(parts["day"])))
    return readings
