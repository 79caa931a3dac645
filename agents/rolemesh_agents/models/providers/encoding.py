"""This module encodes what is sent to a provider, and replaces the lone surrogates that providers refuse."""

from typing import Any

from pydantic_core import PydanticSerializationError, to_json

from rolemesh_protocol import jsonvalue


def encode(value: Any) -> bytes:
    """Encode a request's body, or a part of one."""
    try:
        return to_json(value)
    except PydanticSerializationError:  # The value has a lone surrogate.
        return jsonvalue.dumps(encodable(value))


def encodable(value: Any) -> Any:
    """JSON with each lone surrogate replaced by U+FFFD. SDKs and servers both reject them."""
    if isinstance(value, str):
        return value if value.isascii() else value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, dict):
        return {encodable(key): encodable(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [encodable(inner) for inner in value]
    return value
