"""From JSON to a declared type and back, losing nothing in silence."""

import json
from collections.abc import Iterator
from typing import Any

from pydantic import TypeAdapter, ValidationError

from rolemesh_protocol import jsonvalue
from rolemesh_protocol.errors import InvalidInput, TooLarge
from rolemesh_protocol.messages.envelope import explain

_ANY: TypeAdapter[Any] = TypeAdapter(Any)


def _refuse_undeclared(value: object) -> None:
    if isinstance(value, set | frozenset | bytes | bytearray | Iterator):
        raise ValueError(f"it holds a {type(value).__name__}. Convert it, or declare it in the return type")


# Pydantic would turn NaN into null. Given no type, it would also pick an order for a set and a text for bytes.
_check_typed = json.JSONEncoder(allow_nan=False, skipkeys=True, default=lambda _: None).encode
_check_untyped = json.JSONEncoder(allow_nan=False, skipkeys=True, default=_refuse_undeclared).encode


def from_json(adapter: TypeAdapter[Any] | None, value: Any) -> Any:
    if adapter is None:
        return value
    try:
        return adapter.validate_python(value)
    except ValidationError as error:
        try:
            # A strict model takes a date as text only from JSON, whose parser refuses lone surrogates.
            return adapter.validate_json(jsonvalue.dumps(value))
        except ValidationError:
            raise InvalidInput(explain(error)) from None


def to_json(adapter: TypeAdapter[Any] | None, value: Any) -> bytes:
    """The value as JSON. With no declared type, it may still hold models, dataclasses and dates."""
    if adapter is None:
        try:
            return jsonvalue.encode_payload(value)
        except TooLarge:
            raise
        except InvalidInput:
            return jsonvalue.encode_payload(_dump(_ANY, value))
    try:
        return jsonvalue.encode_payload(_dump(adapter, adapter.validate_python(value)))
    except ValidationError as error:
        raise InvalidInput(explain(error)) from None


def _dump(adapter: TypeAdapter[Any], value: Any) -> Any:
    try:
        python = adapter.dump_python(value, by_alias=True, warnings="error")
        (_check_untyped if adapter is _ANY else _check_typed)(python)
        try:
            return adapter.dump_python(value, mode="json", by_alias=True, warnings="error")
        except UnicodeEncodeError:  # A lone surrogate in a key.
            return python
    except ValueError as error:
        raise InvalidInput(f"JSON cannot hold this value: {error}") from None
