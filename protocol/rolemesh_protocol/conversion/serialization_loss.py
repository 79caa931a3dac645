"""This module finds what Pydantic's serialization lost without an error, by comparing a value with its JSON."""

import dataclasses
import math
from collections import deque
from collections.abc import Iterator, Mapping
from decimal import Decimal
from functools import lru_cache
from typing import Any

from pydantic import BaseModel, RootModel, Secret, SecretBytes, SecretStr, TypeAdapter
from pydantic_core import to_jsonable_python

from rolemesh_protocol.conversion.numpy_values import SCALARS, from_numpy, is_numpy
from rolemesh_protocol.conversion.validation_loss import Loss

MASKED = "it is a secret, and would arrive as asterisks. Pass `.get_secret_value()` if it may be stored"
_CHANGED = "its serializer changes it, and its type cannot read it back. Convert it yourself, and declare the new type"
_LEFT_OUT = (
    "it would be left out, as it is excluded or the declared type has no such field. "
    "Declare the value's own class, or pass one without the field"
)
_ABSENT = object()


def serialization_losses(value: Any, data: Any) -> list[Loss]:
    """`data` is the value as JSON, with the names of its fields for keys."""
    if type(value) in SCALARS:
        if value == data:
            return []
        is_not_finite = type(value) is float and not math.isfinite(value)
        return [Loss((), "JSON cannot hold NaN or infinity" if is_not_finite else _CHANGED)]
    if isinstance(value, BaseModel) or dataclasses.is_dataclass(value):
        return _object_losses(value, data)
    if isinstance(value, Mapping) and isinstance(data, dict):
        if all(type(key) is str for key in value):
            return _item_losses(value, data)
        if len(data) != len(value):
            return [Loss((), "two of its keys are the same in JSON, as 1 and '1' are")]
        return _item_losses(value, dict(zip(value, data.values(), strict=True)))
    if isinstance(value, list | tuple | set | frozenset | deque) and isinstance(data, list) and len(data) == len(value):
        return _item_losses(dict(enumerate(value)), dict(enumerate(data)))
    if is_numpy(value):
        return serialization_losses(from_numpy(value), data)
    cause = _leaf_loss(value, data)
    return [Loss((), cause)] if cause else []


def reads_back(adapter: TypeAdapter[Any], value: Any, data: Any) -> bool:
    """Whether the type makes an equal value of the JSON. If so, whatever a serializer did was no loss."""
    return is_equal(value, _read(adapter, data))


def _item_losses(items: Mapping[Any, Any], data: Mapping[Any, Any]) -> list[Loss]:
    losses = []
    for key, item in items.items():
        written = data.get(key, _ABSENT)
        if written is _ABSENT:
            losses.append(Loss((key,), _LEFT_OUT))
        elif item is not written or type(item) not in SCALARS:
            losses += [loss.under(key) for loss in serialization_losses(item, written)]
    return losses


def _object_losses(value: Any, data: Any) -> list[Loss]:
    if isinstance(value, RootModel):
        losses = serialization_losses(value.root, data)
    elif isinstance(data, dict):
        losses = _item_losses(_contents(value), data)
    else:
        losses = [Loss((), _CHANGED)]
    if not losses:
        return losses
    kind: type = type(value)
    again = _read(_adapter(kind), data)
    if isinstance(value, RootModel) or not isinstance(data, dict):
        return [] if is_equal(value, again) else losses
    # A subclass's own field is lost even if it holds its default, because the next step reads the declared class.
    infos = getattr(kind, "__pydantic_fields__", {})
    has_serializer = bool(infos) and bool(value.__pydantic_decorators__.model_serializers)

    def is_restored(name: str) -> bool:
        is_excluded = name in infos and (infos[name].exclude or infos[name].exclude_if)
        may_be_restored = bool(name in data or is_excluded or has_serializer)
        return may_be_restored and is_equal(getattr(value, name), getattr(again, name, _ABSENT))

    return [loss for loss in losses if not is_restored(loss.path[0])]


def _contents(value: Any) -> dict[str, Any]:
    if isinstance(value, BaseModel):
        fields = type(value).__pydantic_fields__
        return {name: item for name, item in vars(value).items() if name in fields} | (value.model_extra or {})
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def _leaf_loss(value: Any, data: Any) -> str | None:
    if isinstance(value, Secret | SecretStr | SecretBytes):
        return MASKED if serialization_losses(value.get_secret_value(), data) else None
    if isinstance(value, Decimal) and not value.is_finite():
        return "JSON cannot hold NaN or infinity"
    if isinstance(value, Iterator):  # Writing it has used it up.
        return None
    try:
        return None if data == to_jsonable_python(value, fallback=str) else _CHANGED
    except ValueError:
        return _CHANGED


@lru_cache(maxsize=256)
def _adapter(kind: type) -> TypeAdapter[Any] | None:
    try:
        return TypeAdapter(kind)
    except (TypeError, NameError, RuntimeError):  # A dataclass may have fields of any type.
        return None


def _read(adapter: TypeAdapter[Any] | None, data: Any) -> Any:
    try:
        return adapter.validate_python(data, strict=False, by_alias=False, by_name=True) if adapter else _ABSENT
    except Exception:  # noqa: BLE001 - it runs the user's validators on data that they may not expect
        return _ABSENT


def is_equal(value: Any, other: Any) -> bool:
    try:
        return bool(value == other)
    except Exception:  # noqa: BLE001 - it runs the user's `__eq__`, and an array's result has no truth value
        return False
