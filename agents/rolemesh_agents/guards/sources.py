"""This module indexes what a task received, under each name that a citation may give it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any

from rolemesh_agents.guards.numbers import has_letters, numbers_in
from rolemesh_agents.guards.quotes import fold, searchable

INPUT = "input"
_NAMING_KEYS = ("id", "source", "url", "title", "name")


def scalar_text(value: Any) -> str:
    """A string, number or boolean as text. Anything else is empty."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return format(Decimal(repr(value) if isinstance(value, float) else value), "f")
    return value if isinstance(value, str) else ""


def source_name(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "" if isinstance(value, bool) else " ".join(fold(scalar_text(value)).split())


def labels_of(value: Mapping[str, Any]) -> list[Any]:
    """The names that an object gives itself, the most exact first."""
    return [value[key] for key in _NAMING_KEYS if source_name(value.get(key))]


def fields(value: Any) -> Iterator[str]:
    """Each text and number in a JSON value, and each key that is a number or a date."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            if not has_letters(str(key)):
                yield str(key)
            yield from fields(item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from fields(item)
    else:
        yield scalar_text(value)


class Sources:
    """This class holds the citable values by name. A name that several share, such as a tool's, means them all."""

    def __init__(self, task_input: Any, tool_results: Sequence[tuple[str, Any]]) -> None:
        self._named: dict[str, list[Any]] = defaultdict(list)
        self._searchable: dict[str, str] = {}
        self._labels: dict[str, None] = {}
        self._roots = list(dict.fromkeys([INPUT, *(tool for tool, _ in tool_results)]))
        for name, value in [(INPUT, task_input), *tool_results]:
            self._add(name, value)
            self._index(value)
        self._named.pop("", None)

    @property
    def names(self) -> Mapping[str, Any]:
        return self._named

    @property
    def examples(self) -> list[str]:
        """Some valid names to suggest to the model, as they were written."""
        return [*list(self._labels)[:10], *self._roots]

    def contains(self, name: str, quote: str) -> bool:
        if name not in self._searchable:
            self._searchable[name] = "\n".join(map(searchable, fields(self._named[name])))
        return quote in self._searchable[name]

    def numbers(self, names: Iterable[str]) -> set[Decimal]:
        texts = {text for name in names for text in fields(self._named[name])}
        return {number for text in texts for number in numbers_in(text)}

    def _add(self, name: Any, value: Any) -> None:
        values = self._named[source_name(name)]
        if not values or values[-1] is not value:
            values.append(value)

    def _index(self, value: Any) -> None:
        if isinstance(value, list | tuple):
            for item in value:
                self._index(item)
        elif isinstance(value, Mapping):
            labels = labels_of(value)
            for label in labels:
                self._add(label, value)
            if labels:
                self._labels[scalar_text(labels[0])] = None
            for key, item in value.items():
                if isinstance(item, str | list | tuple | Mapping):
                    self._add(key, item)
                    self._index(item)
