"""This module finds what Pydantic's validation lost without an error, by comparing a value with what it became.

The checks are narrow on purpose. A user's own validator may change a value in any way, and that is no loss.
"""

import dataclasses
import math
import operator
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal, InvalidOperation
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from pydantic import (
    AliasChoices,
    AliasPath,
    BaseModel,
    BeforeValidator,
    PlainValidator,
    PydanticUserError,
    RootModel,
    TypeAdapter,
    ValidationError,
    WrapValidator,
)

Source = Literal["input", "output", "reply", "accepted"]
"""An input may have keys that its type does not read, and a handler's output may not.

A model's reply may have them only where every field is given, as such a key could be meant for a missing field.
An accepted reply has already led to a write, so it is not checked for losses.
"""

_UNCHANGING = frozenset((str, int, float, type(None)))
_LEADING_ZERO = re.compile(r"\s*\+?0\d{2,}\s*")
"""This matches a code such as 02134. Two digits, such as 03, are how a month, a day or an hour is written."""
_FLOAT_DIGITS = 17
_FIRST_LIKELY_TIMESTAMP = 10**8
"""This timestamp is in 1973. A smaller number is more likely a year, or a date such as 20261231."""


class Loss(NamedTuple):
    """A loss names a place in a value, and says what a conversion would lose there."""

    path: tuple[Any, ...]
    cause: str

    def under(self, key: Any) -> "Loss":
        return Loss((key, *self.path), self.cause)

    def __str__(self) -> str:
        return f"{'.'.join(map(str, self.path)):.200}: {self.cause}" if self.path else self.cause


class _Field(NamedTuple):
    name: str
    keys: tuple[Any, ...]
    """The keys that the field may be read from."""
    spellings: frozenset[str]
    has_own_parser: bool = False
    """Whether a validator of the user's reads the raw value, and so decides what it becomes."""


def validation_loss(before: Any, after: Any, source: Source) -> Loss | None:
    """Return the first thing that was lost when `before` was validated as `after`, if anything was."""
    if before is after:
        return None
    if isinstance(after, dict) and isinstance(before, Mapping):
        return _mapping_loss(before, after, source)
    if isinstance(after, int | float | datetime):
        cause = _scalar_loss(before, after)
        return Loss((), cause) if cause else None
    if source == "reply" and isinstance(after, date | time | timedelta) and isinstance(before, int | float):
        return Loss((), "a number would be read as seconds. Write it as ISO 8601 text, like 2026-12-31, 09:30 or PT15M")
    if isinstance(after, list | tuple) and isinstance(before, list | tuple):
        if len(before) != len(after) or (_UNCHANGING.issuperset(map(type, before)) and before == after):
            return None
        return _first(zip(range(len(after)), before, after, strict=True), source)
    if isinstance(after, set | frozenset) and isinstance(before, list | tuple | set):
        return _members_loss(before, after)
    if isinstance(after, RootModel):
        return validation_loss(before, after.root, source)
    if isinstance(before, Mapping) and (isinstance(after, BaseModel) or dataclasses.is_dataclass(after)):
        return _object_loss(before, after, source)
    return None


def _first(items: Iterable[tuple[Any, Any, Any]], source: Source) -> Loss | None:
    for key, before, after in items:
        if before is not after and (loss := validation_loss(before, after, source)):
            return loss.under(key)
    return None


def _scalar_loss(before: Any, after: float | datetime) -> str | None:
    if type(before) is type(after) or isinstance(after, bool):
        return None
    if hasattr(before, "dtype") and getattr(before, "ndim", None) == 0:  # A NumPy scalar.
        before = before.item()
    if isinstance(before, bool):
        return "a boolean is not a number" if before == after else None
    if not isinstance(before, str | int | float | Decimal):
        return None
    try:
        number = Decimal(before)
    except InvalidOperation:
        return None
    if isinstance(after, datetime):
        is_misread = number.is_finite() and 0 < number < _FIRST_LIKELY_TIMESTAMP and after.year < 1974
        return "it would be read as seconds since 1970. Write it like 2026-12-31T23:59:00Z" if is_misread else None
    if isinstance(after, float) and not math.isfinite(after):
        return "it is not a finite number"
    if isinstance(before, str) and _LEADING_ZERO.fullmatch(before) and number == after:
        return "a number would lose its leading zero. Declare it as str"
    if isinstance(after, float) and number.is_finite() and float(number) == after:
        is_short_fraction = len(number.as_tuple().digits) <= _FLOAT_DIGITS and number != number.to_integral_value()
        if not is_short_fraction and number not in (Decimal(after), Decimal(repr(float(after)))):
            return "a float would lose some of its digits. Declare it as int, Decimal or str"
    return None


def _members_loss(before: Iterable[Any], after: Iterable[Any]) -> Loss | None:
    """The first loss among a set's items or a mapping's keys, which cannot be paired by position."""
    numbers: dict[Any, float] = {each: each for each in after if isinstance(each, int | float)}
    for member in before if numbers else ():
        with suppress(TypeError, ValueError, ArithmeticError):
            found = numbers.get(Decimal(member), numbers.get(float(member)))
            if found is not None and (cause := _scalar_loss(member, found)):
                return Loss((), cause)
    return None


def _mapping_loss(before: Mapping[Any, Any], after: dict[Any, Any], source: Source) -> Loss | None:
    if before.keys() == after.keys():
        if all(map(operator.is_, before.values(), after.values())):
            return None
        return _first(((key, before[key], item) for key, item in after.items()), source)
    if converted := [key for key in after if type(key) is not str]:
        if len(before) == len(after):
            triples = zip(before, before.values(), after.values(), strict=True)
            return _members_loss(before, after) or _first(triples, source)
        with suppress(ValidationError, PydanticUserError):
            if len(set(map(TypeAdapter(type(converted[0])).validate_python, before))) < len(before):
                return Loss((), f"two of its keys would become the same {type(converted[0]).__name__}")
    elif len(after) < len(before) and source != "input":
        return _undeclared(next(key for key in before if key not in after))
    return _first(((key, before[key], item) for key, item in after.items() if key in before), source)


def _object_loss(before: Mapping[Any, Any], after: Any, source: Source) -> Loss | None:
    kind: type = type(after)
    fields = _fields(kind)
    if fields is None:
        return None
    were_set = after.model_fields_set if isinstance(after, BaseModel) else None
    unread, unset = dict.fromkeys(before), []
    for field in fields:
        key = next((key for key in field.keys if key in before), None)
        if key is None or (were_set is not None and field.name not in were_set):
            unset.append(field)
            continue
        unread.pop(key, None)
        if field.has_own_parser:
            continue
        if loss := validation_loss(before[key], getattr(after, field.name, None), source):
            return loss.under(key)
    for key in unread:
        extras = getattr(after, "__pydantic_extra__", None) or ()
        if key in extras or key in getattr(kind, "model_computed_fields", ()):
            continue
        if meant := next((field for field in unset if _spelling(key) in field.spellings), None):
            return Loss((key,), f"it would be ignored, and the default used instead. Name it {meant.keys[0]!r}")
        if source == "reply" and unset:
            return Loss((key,), f"there is no such field. Use only the schema's fields, such as {unset[0].keys[0]!r}")
        if source == "output" and getattr(kind, "model_config", {}).get("extra") != "ignore":
            return _undeclared(key)
    return None


def _undeclared(key: Any) -> Loss:
    return Loss((key,), "the declared type has no such field, so it would be dropped. Declare it, or leave it out")


@lru_cache(maxsize=1024)
def _fields(kind: Any) -> list[_Field] | None:
    """The class's fields, or None if it has a validator of its own that may read any key."""
    if not hasattr(kind, "__pydantic_fields__"):
        return [_Field(name, (name,), frozenset([_spelling(name)])) for name in kind.__dataclass_fields__]
    if any(each.info.mode != "after" for each in kind.__pydantic_decorators__.model_validators.values()):
        return None
    validators = kind.__pydantic_decorators__.field_validators.values()
    parsed = {name for each in validators if each.info.mode != "after" for name in each.info.fields}
    fields = []
    for name, info in kind.__pydantic_fields__.items():
        alias = info.validation_alias or name
        choices = alias.choices if isinstance(alias, AliasChoices) else [alias]
        keys = (*(each.path[0] if isinstance(each, AliasPath) else each for each in choices), name)
        spellings = frozenset(map(_spelling, (*keys, info.serialization_alias or name)))
        is_annotated = any(isinstance(each, BeforeValidator | PlainValidator | WrapValidator) for each in info.metadata)
        fields.append(_Field(name, keys, spellings, has_own_parser=is_annotated or name in parsed))
    return fields


def _spelling(key: Any) -> str:
    """Normalise a key, so that dueOn, due_on and Due On are the same."""
    return re.sub(r"(?<=.)[\s_-]", "", str(key)).casefold()
