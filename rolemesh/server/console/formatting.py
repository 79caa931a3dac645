"""These filters format values for the console's pages. Each returns plain text, which the templates then escape."""

import json
import math
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any
from urllib.parse import urlencode

from rolemesh_protocol.messages.result import Usage

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_INVISIBLE = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\ufffc\U000e0100-\U000e01ef]"
)
"""Python counts these characters as printable, but they are invisible."""
_BEYOND_ASCII = re.compile("[^\n -~]")
_MAX_ONE_LINE = 52
_MAX_COMPACT = 10_000


def _escape(char: str) -> str:
    return json.dumps(char)[1:-1] if char != "\x7f" else "\\u007f"


def escape_controls(value: Any) -> Any:
    """Escape the characters that could reorder nearby text, or that cannot be encoded. All output passes through."""
    if value is None:
        return ""
    if hasattr(value, "__html__"):
        return value
    return _CONTROLS.sub(lambda match: _escape(match[0]), str(value).replace("\r\n", "\n"))


def exact_json(value: Any) -> str:
    """Return JSON in which every character is visible."""

    def seen(match: re.Match[str]) -> str:
        return match[0] if match[0].isprintable() and not _INVISIBLE.match(match[0]) else _escape(match[0])

    return _BEYOND_ASCII.sub(seen, _indented(value, ""))


def _indented(value: Any, indent: str) -> str:
    """Return indented JSON, in which a short value stays on one line."""
    line = json.dumps(value, ensure_ascii=False)
    inner = f"{indent}  "
    if len(line) <= _MAX_ONE_LINE or not isinstance(value, dict | list):
        return line
    if len(line) > _MAX_COMPACT:
        return json.dumps(value, ensure_ascii=False, indent=2).replace("\n", f"\n{indent}")
    if isinstance(value, dict):
        parts = [f"{json.dumps(key, ensure_ascii=False)}: {_indented(each, inner)}" for key, each in value.items()]
    else:
        parts = [_indented(each, inner) for each in value]
    return f"{line[0]}\n{inner}" + f",\n{inner}".join(parts) + f"\n{indent}{line[-1]}"


def text_or_json(value: Any) -> str:
    """Return text as it is, and any other value as JSON."""
    return value if isinstance(value, str) and value else exact_json(value)


def preview(value: Any, most: int = 160) -> str:
    """Return the start of a value, on one line."""
    text = value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)
    return " ".join(text[:most].split()) + ("…" if len(text) > most else "")


def as_datetime(when: datetime | float) -> datetime:
    return when if isinstance(when, datetime) else datetime.fromtimestamp(when, UTC)


def format_usage(usage: Usage | Mapping[str, Any] | None) -> str:
    spent = Usage.model_validate(usage or {})
    parts = [f"{spent.input_tokens:,} tokens in, {spent.output_tokens:,} out"] if spent.tokens else []
    return " · ".join([*parts, money(spent.usd)] if spent.usd else parts)


def money(usd: float | None) -> str:
    """Show at least two significant digits, so that a small cost does not read as nothing."""
    if usd is None:
        return ""
    if not 0 < usd < 1:
        return f"${usd:,.2f}"
    decimals = max(4, 1 - math.floor(math.log10(usd)))
    return "$" + f"{usd:.{decimals}f}".rstrip("0").ljust(len("0.00"), "0")


def url(page: str, /, **query: Any) -> str:
    """Build a link. Ids go in the query, because there a browser does not interpret `/` and `..`."""
    given = {name: value for name, value in query.items() if value}
    return f"{page}?{urlencode(given, doseq=True, errors='replace')}" if given else page
