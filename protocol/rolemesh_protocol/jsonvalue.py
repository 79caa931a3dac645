"""This module encodes and decodes JSON without loss: it keeps integers of any width, empty lists and lone surrogates.

The JSON code of Pydantic and of Lua each lose some of those, so users' data must always go through this module.
"""

import hashlib
import json
from typing import Any, NoReturn

from rolemesh_protocol.bounds import MAX_NESTING, MAX_PAYLOAD_BYTES, MIB
from rolemesh_protocol.errors import InvalidInput, TooLarge

_CONTAINERS = (dict, list, tuple)
_TOO_DEEP = f"the value is nested more than {MAX_NESTING} levels deep"


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON value")


_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode
_decode = json.JSONDecoder(parse_constant=_refuse_constant).decode


def dumps(value: Any) -> bytes:
    """Encode with no bound on size. A lone surrogate becomes its JSON escape."""
    try:
        return _encode(value).encode("utf-8", "backslashreplace")
    except RecursionError:
        raise TooLarge(_TOO_DEEP) from None
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"JSON cannot hold this value: {error}") from None


def as_text(value: Any) -> str:
    """Return text as it is, and any other value as JSON."""
    return value if isinstance(value, str) else dumps(value).decode()


def loads(data: bytes | str) -> Any:
    try:
        return _decode(data.decode() if isinstance(data, bytes) else data)
    except RecursionError:
        raise TooLarge(_TOO_DEEP) from None
    except ValueError as error:
        raise InvalidInput(f"not valid JSON: {error}") from None


def encode_payload(value: Any) -> bytes:
    """Encode an input or output, within the bounds on size and nesting."""
    data = dumps(value)
    if len(data) > MAX_PAYLOAD_BYTES:
        raise TooLarge(
            f"the value is {len(data) / MIB:.1f} MiB as JSON, and the limit is "
            f"{MAX_PAYLOAD_BYTES // MIB} MiB. Store it elsewhere and pass its address"
        )
    if data.count(b"[") + data.count(b"{") > MAX_NESTING and _too_deep(value):
        raise TooLarge(_TOO_DEEP)
    return data


def _too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, _CONTAINERS) else []
    for _ in range(MAX_NESTING):
        level = [
            inner
            for outer in level
            for inner in (outer.values() if isinstance(outer, dict) else outer)
            if isinstance(inner, _CONTAINERS)
        ]
        if not level:
            return False
    return True


def digest(data: bytes) -> str:
    """Return the name under which these bytes are stored."""
    return hashlib.sha256(data).hexdigest()[:32]


def fingerprint(value: Any) -> str:
    """Return a digest that is the same for equal values, whatever the order of their keys."""
    return digest(json.dumps(value, sort_keys=True).encode())
