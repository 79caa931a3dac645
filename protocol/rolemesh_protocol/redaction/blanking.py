"""This module finds the values of named fields in data and in text, and blanks those values and their copies."""

import html
import json
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import quote, quote_plus

from rolemesh_protocol.redaction.matching import Matcher

MARK = "[redacted]"
_SHORTEST = 3
"""Copies of a shorter value are not blanked, because they cannot be told from ordinary text."""

_decode = json.JSONDecoder(strict=False).decode
_QUOTED = r"""'(?P<single>(?:[^'\\]++|\\.)*+)'?|"(?P<double>(?:[^"\\]++|\\.)*+)"?"""
"""This matches a JSON or Python string, even if its end was cut off."""
_NUMBER = r"(?P<number>-?\d++(?:\.\d++)?(?:[eE][-+]?\d++)?)"
_SCALAR = re.compile(rf"{_QUOTED}|{_NUMBER}|(?P<word>(?i:true|false|null|none)\b)|(?P<rest>[^,}}\n]*+)", re.DOTALL)
_TOKEN = re.compile(rf"(?:{_QUOTED}|{_NUMBER})(?P<key>\s*+:)?|(?P<open>[\[{{])|(?P<close>[\]}}])", re.DOTALL)


class FieldFinder:
    """The finder is the first pass of a redaction. It collects the fields' values in `secrets`, and changes nothing."""

    def __init__(self, fields: Collection[str]) -> None:
        self.fields = {field.casefold() for field in fields}
        self.secrets: set[str] = set()
        self.found = False
        names = "|".join(re.escape(form) for field in fields for form in {field, json.dumps(field)[1:-1]})
        self._named = re.compile(rf"""["'](?:{names})["']\s*:\s*""", re.IGNORECASE)

    def data(self, value: Any, *, named: bool = True) -> Any:
        """Visit a JSON value. If `named` is false, its keys and numbers are Rolemesh's, and only texts are visited."""
        match value:
            case str():
                return self.text(value)
            case list() | tuple():
                return [self.data(each, named=named) for each in value]
            case dict() if named:
                return {
                    self.text(key): self.field(each) if key.casefold() in self.fields else self.data(each)
                    for key, each in value.items()
                }
            case dict():
                return {key: self.data(each, named=False) for key, each in value.items()}
            case int() | float() if named and not isinstance(value, bool):
                return value if self.text(str(value)) == str(value) else MARK
        return value

    def field(self, value: Any) -> Any:
        """Visit the value of a field that is to be redacted."""
        if isinstance(value, dict | list):
            for each in value.values() if isinstance(value, dict) else value:
                self.field(each)
        elif value is not None and value != MARK:
            self.found = True
            if not isinstance(value, bool) and len(text := str(value).strip()) >= _SHORTEST:
                self.secrets.add(text)
        return value

    def text(self, text: str) -> str:
        for form in {text, text.replace('\\"', '"')}:  # JSON may stand inside a JSON string.
            for _, _, value in self._fields_in(form):
                self.field(value)
        return text

    def _fields_in(self, text: str) -> Iterator[tuple[int, int, Any]]:
        end = 0
        while match := self._named.search(text, end):
            value, end = _value_at(text, match.end())
            yield match.end(), end, value


class Blanker(FieldFinder):
    """The blanker is the second pass of a redaction. It replaces the fields' values and their copies with MARK."""

    def __init__(self, fields: Collection[str], secrets: Collection[str]) -> None:
        super().__init__(fields)
        self._copies = Matcher([MARK, *(form for secret in secrets for form in _forms(secret))])

    def field(self, value: Any) -> Any:
        return None if value is None else MARK

    def text(self, text: str) -> str:
        text = _replace(text, ((start, end) for start, end, _ in self._fields_in(text)), f'"{MARK}"')
        return _replace(text, self._copies.spans(text), MARK)


def _replace(text: str, spans: Iterable[tuple[int, int]], mark: str) -> str:
    parts: list[str] = []
    done = 0
    for start, end in spans:
        parts += (text[done:start], mark)
        done = end
    return "".join((*parts, text[done:]))


def _value_at(text: str, start: int) -> tuple[Any, int]:
    """Parse the value at `start`, and return it with its end. A list or an object becomes the list of its leaves.

    JSON's decoder is not used, because for each error it counts the lines of the whole text, which is quadratic.
    """
    if not text.startswith(("[", "{"), start):
        scalar = _SCALAR.match(text, start)
        assert scalar
        return _leaf(scalar), scalar.end()
    leaves: list[Any] = []
    depth = 0
    end = start
    for token in _TOKEN.finditer(text, start):
        depth += bool(token["open"]) - bool(token["close"])
        if token.lastgroup not in ("open", "close", "key"):
            leaves.append(_leaf(token))
        end = token.end()
        if not depth:
            break
    return leaves, end


def _leaf(token: re.Match[str]) -> Any:
    kind = token.lastgroup or "rest"
    if kind == "word":
        return {"true": True, "false": False}.get(token[kind].lower())
    if kind in ("double", "number"):
        with suppress(ValueError):
            return _decode(token[0])
    return token[kind]


def _forms(secret: str) -> set[str]:
    """Return the secret as it is, and escaped for JSON (once and twice), Python, HTML and URLs."""
    forms = {secret}
    for _ in range(2):
        forms |= {json.dumps(form, ensure_ascii=plain)[1:-1] for form in forms for plain in (True, False)}
    raw = secret.encode(errors="backslashreplace")
    return forms | {repr(secret)[1:-1], html.escape(secret), quote(raw), quote(raw, safe=""), quote_plus(raw)}
