"""This module lets a model cite by number. It numbers the passages of the sources, and copies those that are cited.

The model sees a marker such as [§1] before each passage. Text that already looks like a marker is shown with one more
§. Whatever the model writes has both changes undone, so no marker reaches an output or a tool.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from rolemesh_agents.conversation.attachments import map_strings, without_attachments
from rolemesh_agents.conversation.citation_schema import CitationSchema
from rolemesh_agents.guards.sources import INPUT, labels_of, scalar_text, source_name
from rolemesh_agents.guards.splitting import split_passages
from rolemesh_protocol.errors import InvalidInput
from rolemesh_protocol.files.value import as_file
from rolemesh_protocol.wording import shorten

CITE_BY_NUMBER = (
    "Each passage starts with its number, such as [§1]. In `evidence`, give the numbers of the passages that you rely "
    "on. State no figure that is not in them, or in the request."
)
"""This goes into the prompt. It also shows that a recorded conversation had markers."""

_LOOKS_LIKE_MARKER = re.compile(r"\[(?=§+\d)")
_ESCAPED = re.compile(r"\[§(?=§+\d)")
_MARKERS = r"(?:\[§\d+(?: ?[,;–-] ?§?\d+)*\])+"
_MARKER = re.compile(rf"(?<!\S){_MARKERS} | ?{_MARKERS}(?! )|{_MARKERS}")
"""This matches markers with the space that came with them."""
_NUMBER = re.compile(r"\s*\[?§?\s*(\d{1,9})\]?\s*")
_ID_KEYS = ("id", "source", "url")
_MAX_NAME_BYTES = 120
_ADDRESS = re.compile(r"[\w+.-]+://\S+|[!-~]+")
_SENTENCE = re.compile(r"(?:\S+\s+){3}.*[.!]\W*$|[。！\n]")


class Passages:
    """This class holds the numbered passages of one conversation."""

    def __init__(self, citation: CitationSchema, received: Sequence[tuple[str, Any]]) -> None:
        """`received` is the attempt's growing list of what tools and delegates have returned."""
        self.citation = citation
        self._received = received
        self._passages: list[tuple[str, str]] = []
        """The source and text of each passage. The first has the number 1."""
        self.copied: set[tuple[str, str]] = set()
        """The source and quote of each citation that was made here, and so needs no check."""

    @property
    def count(self) -> int:
        return len(self._passages)

    def number_input(self, value: Any) -> Any:
        return self._number(value, [], [INPUT], by_key=True)

    def number_result(self, name: str, value: Any) -> Any:
        """An error, or the reply of a tool such as `todo`, is no source and gets no numbers."""
        if (name, value) not in self._received:
            return escape_markers(value)
        return self._number(value, [], [name], by_key=False)

    def _number(self, value: Any, labels: list[str], names: list[str], *, by_key: bool) -> Any:
        """`labels` and `names` are what a citation may call the value's source, the most exact first.

        With `by_key`, the keys of an object name its parts. Those of a list's items are only the fields of a record.
        """
        if isinstance(value, list):
            return [self._number(item, labels, names, by_key=False) for item in value]
        if as_file(value):
            return value
        if isinstance(value, dict):
            names_only = {key: item for key, item in value.items() if key != "source" or not _is_prose(item)}
            own_labels = labels_of(names_only)
            labels = [*map(_label_text, own_labels), *labels]
            numbered = {}
            for key, item in value.items():
                shown_key = escape_markers(key)
                if key in _ID_KEYS and len(value) > 1 and own_labels[:1] == [item]:
                    numbered[shown_key] = escape_markers(item)
                    continue
                own = [key] if isinstance(item, str | list | dict) and key.strip() else []
                numbered[shown_key] = self._number(item, labels, own + names if by_key else names + own, by_key=by_key)
            return numbered
        text = scalar_text(value)
        source = next(filter(self.citation.allows_source, labels + names), None)
        if source is None or not text or without_attachments(text) == "[attachment]":
            return escape_markers(value)
        return self._mark(source, text)

    def _mark(self, source: str, text: str) -> str:
        parts: list[str] = []
        shown = 0
        for start, end in split_passages(text, self.citation.max_quote_chars):
            if self.citation.allows_quote(text[start:end]):
                self._passages.append((source, text[start:end]))
                space = "" if text[start - 1 : start].strip() else " "  # None is added inside a word.
                parts += [escape_markers(text[shown:start]), f"[§{self.count}]{space}"]
                shown = start
        return "".join([*parts, escape_markers(text[shown:])])

    def resolve(self, answer: Any) -> Any:
        """Replace the numbers in an answer's `evidence` with citations. Raises InvalidInput, worded for the model."""
        if not isinstance(answer, dict) or not isinstance(answer.get("evidence"), list):
            return without_markers(answer)
        citations = []
        for item in answer["evidence"]:
            if (citation := self._citation(item)) not in citations:
                citations.append(citation)
        if not citations:
            raise InvalidInput(f"`evidence` is empty. {self._advice()}")
        return without_markers(answer) | {"evidence": citations}

    def _citation(self, item: Any) -> Any:
        fields = item if isinstance(item, Mapping) else {"passage": item}
        if "passage" not in fields and "quote" in fields:  # The model wrote the quote out, so it will be checked.
            return without_markers(item)
        given = fields.get("passage")
        number = _NUMBER.fullmatch(scalar_text(given).removesuffix(".0"))
        if not number or not 1 <= int(number[1]) <= self.count:
            raise InvalidInput(f"`evidence` has {shorten(repr(item), 60)}, which names no passage. {self._advice()}")
        source, quote = self._passages[int(number[1]) - 1]
        self.copied.add((source, quote))
        others = without_markers({key: value for key, value in fields.items() if key != "passage"})
        return others | {"source": source, "quote": quote}

    def _advice(self) -> str:
        if not self._passages:
            return "You have been given no passage yet, so there is nothing to cite"
        return f"Give the numbers of the passages that you rely on, from 1 to {self.count}"


def _is_prose(value: Any) -> bool:
    """Whether a field named `source` holds the source's text, and not its name."""
    if not isinstance(value, str) or _ADDRESS.fullmatch(value):
        return False
    return len(value.encode(errors="replace")) > _MAX_NAME_BYTES or bool(_SENTENCE.search(value.strip()))


def _label_text(label: Any) -> str:
    """The evidence check knows the id 7.0 as 7."""
    return label if isinstance(label, str) else source_name(label)


def escape_markers(value: Any) -> Any:
    return map_strings(value, lambda text: _LOOKS_LIKE_MARKER.sub("[§", text), keys=True)


def without_markers(value: Any) -> Any:
    """Undo the marking in a value that a model wrote."""
    return map_strings(value, lambda text: _ESCAPED.sub("[", _MARKER.sub("", text)), keys=True)
