"""From a case and its output to scores between 0 and 1, by name."""

import inspect
import unicodedata
from collections.abc import Mapping
from copy import deepcopy
from numbers import Real
from pathlib import Path
from typing import Any

from rolemesh.evaluation.cases import WHOLE, Case
from rolemesh.replay.changes import first_difference
from rolemesh.rows.cell import convert
from rolemesh_agents.attempt.handler import describe, find
from rolemesh_protocol.errors import InvalidInput, InvalidMesh

_TYPES = {bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
_OFFERED = ("output", "expected", "input")


def field_of(output: Any, field: str) -> Any:
    """Null where the output lacks it. `a.b` is a field inside a field, and `a.0` an item."""
    if field == WHOLE or (isinstance(output, dict) and field in output):
        return output if field == WHOLE else output[field]
    for part in field.split("."):
        if isinstance(output, list) and part.isdecimal() and int(part) < len(output):
            output = output[int(part)]
        else:
            output = output.get(part) if isinstance(output, dict) else None
    return output


def matches(label: Any, actual: Any) -> bool:
    """A table's cells are text, so a label that is text is read as the type that the output has."""
    if isinstance(label, str) and isinstance(actual, str):
        return label.strip() == actual.strip()
    if isinstance(label, str) and actual is None:
        return label.strip() == "null"
    if isinstance(label, str):
        try:
            label = convert(label.strip(), "", frozenset({_TYPES[type(actual)]}), ",")
        except InvalidInput:
            return False
    return first_difference(label, actual) is None


def nearly_matches(label: Any, actual: Any) -> bool:
    """It is wrong only by case, width, spacing or punctuation, so the label may be mistyped."""
    if not (isinstance(label, str) and isinstance(actual, str)) or matches(label, actual):
        return False
    one, other = ([*filter(str.isalnum, unicodedata.normalize("NFKC", text).casefold())] for text in (label, actual))
    return one == other


async def by_field(case: Case, output: Any) -> dict[str, float]:
    return {field: float(matches(label, field_of(output, field))) for field, label in case.expected.items()}


class ScorerFailed(Exception):
    """The user's function raised, or gave no score."""


class UserScorer:
    def __init__(self, reference: str, folder: Path) -> None:
        if ":" not in reference:
            raise InvalidInput(f"--scorer {reference}: write it as module:function")
        try:
            self._function, self._folder = find(reference, folder), folder
        except InvalidMesh as error:
            raise InvalidInput(f"--scorer {reference}: {error}") from None
        self._names = list(inspect.signature(self._function).parameters) if callable(self._function) else []
        if "output" not in self._names or not {*self._names} <= {*_OFFERED}:
            raise InvalidInput(f"--scorer {reference}: it must take `output`, and may take `expected` and `input`")

    async def __call__(self, case: Case, output: Any) -> dict[str, float]:
        expected = case.expected[WHOLE] if list(case.expected) == [WHOLE] else case.expected
        offered = dict(zip(_OFFERED, deepcopy((output, expected, case.row.value)), strict=True))
        try:
            given = self._function(**{name: offered[name] for name in self._names})
            given = await given if inspect.isawaitable(given) else given
        except Exception as error:  # noqa: BLE001 - the user's code
            raise ScorerFailed(describe(error, self._folder)) from None
        scores = given if isinstance(given, Mapping) else {"score": given}
        if not scores or not all(isinstance(score, Real) and 0 <= float(score) <= 1 for score in scores.values()):
            raise ScorerFailed(f"it gave {given!r:.80}. Return a bool, a number from 0 to 1, or a dict of those")
        return {str(name): float(score) for name, score in scores.items()}
