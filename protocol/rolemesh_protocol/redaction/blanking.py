"""Find the values of named fields in data and in text, and blank them and their copies."""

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
"""A copy of anything shorter cannot be told from ordinary text."""

_decode = json.JSONDecoder(strict=False).decode
_QUOTED = r"""'(?P<single>(?:[^'\\]++|\\.)*+)'?|"(?P<double>(?:[^"\\]++|\\.)*+)"?"""
"""JSON's or Python's, and perhaps cut off."""
_NUMBER = r"(?P<number>-?\d++(?:\.\d++)?(?:[eE][-+]?\d++)?)"
_SCALAR = re.compile(rf"{_QUOTED}|{_NUMBER}|(?P<word>(?i:true|false|null|none)\b)|(?P<rest>[^,}}\n]*+)", re.DOTALL)
_TOKEN = re.compile(rf"(?:{_QUOTED}|{_NUMBER})(?P<key>\s*+:)?|(?P<open>[\[{{])|(?P<close>[\]}}])", re.DOTALL)


class FieldFinder:
    """The first pass. It gives back all that it is given, and gathers `secrets`."""

    def __init__(self, fields: Collection[str]) -> None:
        self.fields = {field.casefold() for field in fields}
        self.secrets: set[str] = set()
        self.found = False
        names = "|".join(re.escape(form) for field in fields for form in {field, json.dumps(field)[1:-1]})
        self._named = re.compile(rf"""["'](?:{names})["']\s*:\s*""", re.IGNORECASE)

    def data(self, value: Any, *, named: bool = True) -> Any:
        """Without `named` the keys and numbers are Rolemesh's own, and only the texts are users'."""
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
    """The second pass."""

    def __init__(self, fields: Collection[str], secrets: Collection[str]) -> None:
        super().__init__(fields)
        self._copies = Matcher([MARK, *(form for secret in secrets for form in _forms(secret))])

    def field(self, value: Any) -> Any:
        return None if value is None else MARK

    def text(self, text: str) -> str:
        text = _replace(text, ((start, end) for start, end, _ in self._fields_in(text)), f'"{MARK}"')
        return _replace(text, self._copies.spans(text), MARK)


def _replace(text: str, spans: Iterable[tuple[int, int]], mark: str) -> str:
    parts, done = list[str](), 0
    for start, end in spans:
        parts += (text[done:start], mark)
        done = end
    return "".join((*parts, text[done:]))


def _value_at(text: str, start: int) -> tuple[Any, int]:
    """The value that is written there, and where it ends. A list or an object is given as the list of its leaves.

    It reads no further than that end. JSON's decoder would, and it counts the lines of the whole text for each error.
    """
    if not text.startswith(("[", "{"), start):
        scalar = _SCALAR.match(text, start)
        assert scalar
        return _leaf(scalar), scalar.end()
    leaves, depth, end = list[Any](), 0, start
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
    """As it is, and as JSON (up to twice over), Python, a page and an address would write it."""
    forms = {secret}
    for _ in range(2):
        forms |= {json.dumps(form, ensure_ascii=plain)[1:-1] for form in forms for plain in (True, False)}
    raw = secret.encode(errors="backslashreplace")
    return forms | {repr(secret)[1:-1], html.escape(secret), quote(raw), quote(raw, safe=""), quote_plus(raw)}
