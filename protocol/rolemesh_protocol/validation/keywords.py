"""This module defines the keywords that Rolemesh adds to a schema to bound a check's time, and its lenient formats.

The validator cannot be interrupted. So once a check's time is up, each added keyword fails, which ends the check
quickly.
"""

import json
import re
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from jsonschema_rs import Draft202012Validator, Validator

MAX_CHECK_SECONDS = 0.7
"""The processor time that one check may use. Time spent waiting for a processor does not count."""

IN_TIME = "x-rolemesh-in-time"
BACKTRACKING_PATTERN = "x-rolemesh-pattern"
MISSING_REFERENCE = "x-rolemesh-missing"

_LONGEST_BACKTRACKED = 1_000_000
"""The most characters for a backtracking pattern.

In longer text, `regex` reads its clock too seldom to stop in time.
"""

_SURROGATE_FIRST_BYTE = re.compile(rb"\xed(?=[\xa0-\xbf])")
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"000000000")
_DURATION = re.compile(r"-?P(?=.)(\d+Y)?(\d+M)?(\d+W)?(\d+D)?(T(?=.)(\d+H)?(\d+M)?(\d+(\.\d+)?S)?)?", re.ASCII)
_CLOCK = re.compile(
    r"(?P<time>\d\d:\d\d)(?P<seconds>:\d\d(?:\.\d++)?)?(?:[Zz]|(?P<hours>[+-]\d\d)(?::?(?P<minutes>\d\d))?)?\Z",
    re.ASCII,
)
_UNIQUE = Draft202012Validator({"uniqueItems": True})


class Check:
    """This is the state of one check in progress.

    The validator hides what a keyword raises, so keywords report here.
    """

    def __init__(self, max_seconds: float) -> None:
        self.timed_out = False
        self.missing_reference: str | None = None
        self._deadline = time.thread_time() + max_seconds
        self._earliest_end = time.monotonic() + max_seconds

    def seconds_left(self) -> float:
        return self._deadline - time.thread_time()

    def in_time(self) -> bool:
        # The wall clock is much cheaper to read than a thread's processor time.
        if not self.timed_out and time.monotonic() >= self._earliest_end:
            left = self.seconds_left()
            self.timed_out = left <= 0
            self._earliest_end = time.monotonic() + left
        return not self.timed_out


current_check: ContextVar[Check] = ContextVar("current_check")


def without_surrogates(value: Any) -> Any:
    """Return a copy that Rust can read, in which each lone surrogate is replaced by its own private-use character."""
    data = json.dumps(value, ensure_ascii=False).encode(errors="surrogatepass")
    return json.loads(_SURROGATE_FIRST_BYTE.sub(b"\xee", data))


def passes(validator: Validator, value: Any) -> bool:
    try:
        return validator.is_valid(value)
    except UnicodeEncodeError:
        return validator.is_valid(without_surrogates(value))


class _Keyword:
    def __init__(self, parent_schema: dict[str, Any], value: Any, schema_path: list[str | int]) -> None:
        self._setting = value


class _InTime(_Keyword):
    def validate(self, instance: Any) -> None:
        if not current_check.get().in_time():
            raise TimeoutError


class _MissingReference(_Keyword):
    def validate(self, instance: Any) -> None:
        current_check.get().missing_reference = self._setting


class _BacktrackingPattern(_Keyword):
    """This keyword runs a pattern that the linear-time engine cannot run, such as one with a lookahead.

    The validator's own backtracking engine has no time limit, and takes quadratic time on `(?=.*[0-9])x`.
    """

    def __init__(self, parent_schema: dict[str, Any], value: Any, schema_path: list[str | int]) -> None:
        import regex  # Few schemas need it.

        try:
            self._pattern = regex.compile(value)
        except regex.error as error:
            raise ValueError(f"it is not a regular expression: {error}") from None

    def validate(self, instance: Any) -> None:
        if not isinstance(instance, str):
            return
        check = current_check.get()
        try:
            if len(instance) > _LONGEST_BACKTRACKED:
                raise TimeoutError
            if not self._pattern.search(instance, timeout=max(check.seconds_left(), 0)):
                raise ValueError("the text does not match")
        except (TimeoutError, MemoryError):
            check.timed_out = True
            raise


class _UniqueItems(_Keyword):
    """This keyword replaces the validator's `uniqueItems`.

    The validator hashes a number as a float, so it takes quadratic time on long integers that are close together.
    """

    def validate(self, instance: Any) -> None:
        if not (self._setting and isinstance(instance, list)):
            return
        if not current_check.get().in_time():
            raise TimeoutError
        data = json.dumps(instance).encode() if len(instance) > 16 else b""
        if b"0" * 17 in data.translate(_DIGITS_TO_ZERO):
            instance = json.loads(data, parse_int=lambda digits: int(digits) if len(digits) < 17 else {"\0": digits})
        if not passes(_UNIQUE, instance):
            raise ValueError("an item is repeated")


KEYWORDS: dict[str, Any] = {
    IN_TIME: _InTime,
    MISSING_REFERENCE: _MissingReference,
    BACKTRACKING_PATTERN: _BacktrackingPattern,
    "uniqueItems": _UniqueItems,
}


def _format(name: str) -> Callable[[str], bool]:
    return Draft202012Validator({"format": name}, validate_formats=True).is_valid


def _with_optional_offset(name: str) -> Callable[[str], bool]:
    """Accept a time with no seconds, no offset or no colon in its offset.

    ISO 8601 allows those, and Python writes them.
    """
    is_valid = _format(name)

    def check(text: str) -> bool:
        clock = _CLOCK.search(text)
        if clock is None:
            return is_valid(text)
        day = text[: clock.start()].replace(" ", "T", 1)
        offset = f"{clock['hours']}:{clock['minutes'] or '00'}" if clock["hours"] else "Z"
        return is_valid(f"{day}{clock['time']}{clock['seconds'] or ':00'}{offset}")

    return check


FORMATS: dict[str, Callable[[str], bool]] = {
    "date-time": _with_optional_offset("date-time"),
    "time": _with_optional_offset("time"),
    "duration": lambda text: _DURATION.fullmatch(text) is not None,
    # Addresses may hold letters of any script.
    "email": _format("idn-email"),
    "uri": _format("iri"),
    "uri-reference": _format("iri-reference"),
}
