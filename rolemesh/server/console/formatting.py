"""Values as the console's pages show them. Each function gives plain text, which the templates then escape."""

import json
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any
from urllib.parse import urlencode

from rolemesh_protocol.messages.result import Usage

_HARMFUL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\ufffc\U000e0100-\U000e01ef]"
)
"""Python calls these printable, yet they leave no mark."""
_BEYOND_ASCII = re.compile("[^\n -~]")
_LINE, _LAID_OUT = 52, 10_000


def _escape(char: str) -> str:
    return json.dumps(char)[1:-1] if char != "\x7f" else "\\u007f"


def harmless(value: Any) -> Any:
    """Applied to all that a page prints: what could reorder the text around it, or not be encoded, is spelled out."""
    if value is None:
        return ""
    if hasattr(value, "__html__"):
        return value
    return _HARMFUL.sub(lambda match: _escape(match[0]), str(value).replace("\r\n", "\n"))


def exact(value: Any) -> str:
    """JSON in which every character can be seen."""

    def seen(match: re.Match[str]) -> str:
        return match[0] if match[0].isprintable() and not _BLANK.match(match[0]) else _escape(match[0])

    return _BEYOND_ASCII.sub(seen, _laid_out(value, ""))


def _laid_out(value: Any, indent: str) -> str:
    """What is short stays on one line."""
    line, inner = json.dumps(value, ensure_ascii=False), f"{indent}  "
    if len(line) <= _LINE or not isinstance(value, dict | list):
        return line
    if len(line) > _LAID_OUT:
        return json.dumps(value, ensure_ascii=False, indent=2).replace("\n", f"\n{indent}")
    if isinstance(value, dict):
        parts = [f"{json.dumps(key, ensure_ascii=False)}: {_laid_out(each, inner)}" for key, each in value.items()]
    else:
        parts = [_laid_out(each, inner) for each in value]
    return f"{line[0]}\n{inner}" + f",\n{inner}".join(parts) + f"\n{indent}{line[-1]}"


def prose(value: Any) -> str:
    """Text as it is, and anything else as JSON."""
    return value if isinstance(value, str) and value else exact(value)


def glance(value: Any, most: int = 160) -> str:
    text = value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)
    return " ".join(text[:most].split()) + ("…" if len(text) > most else "")


def instant(when: datetime | float) -> datetime:
    return when if isinstance(when, datetime) else datetime.fromtimestamp(when, UTC)


def used(usage: Usage | Mapping[str, Any] | None) -> str:
    spent = Usage.model_validate(usage or {})
    parts = [f"{spent.input_tokens:,} tokens in, {spent.output_tokens:,} out"] if spent.tokens else []
    return " · ".join([*parts, money(spent.usd)] if spent.usd else parts)


def money(usd: float | None) -> str:
    return "" if usd is None else f"${usd:,.2f}" if usd >= 1 else f"${usd:.4f}"


def url(page: str, /, **query: Any) -> str:
    """Ids go in the query, where `/` and `..` mean nothing to a browser."""
    given = {name: value for name, value in query.items() if value}
    return f"{page}?{urlencode(given, errors='replace')}" if given else page
