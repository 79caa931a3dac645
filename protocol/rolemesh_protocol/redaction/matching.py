"""Find the copies of many texts in another text, in any case, in time that is linear in their lengths."""

import re
from bisect import bisect_left
from collections.abc import Iterable

from ahocorasick_rs import AhoCorasick

_PREFIX = 64
"""The automaton holds this many characters of each text, as it needs far more memory than the text itself."""

_WINDOW = 16_384
"""Characters in one search. Each may end up to _PREFIX matches, so this bounds the list that a search returns."""

_VARIANTS = {"ς": "σ", "ı": "i", "ſ": "s", "µ": "μ"}
_SURROGATE = re.compile("[\ud800-\udfff]")


def _fold(text: str) -> str:
    """Lower case, with every character in its place. The automaton takes no lone surrogate."""
    if text.isascii():
        return text.lower()
    text = text.replace("İ", "i").lower()  # The only letter whose lower case is longer.
    for variant, letter in _VARIANTS.items():
        text = text.replace(variant, letter)
    return _SURROGATE.sub("\ufffd", text)


class Matcher:
    """A long text is found by its first characters, and then as far as the copy agrees with it."""

    def __init__(self, wanted: Iterable[str]) -> None:
        folded = set(map(_fold, wanted))
        self._long = sorted(text for text in folded if len(text) > _PREFIX)
        self._automaton = AhoCorasick({text[:_PREFIX] for text in folded}, store_patterns=False)

    def spans(self, text: str) -> list[tuple[int, int]]:
        """The start and end of each copy, in order. Copies that overlap are one span."""
        text, spans = _fold(text), list[tuple[int, int]]()
        for offset in range(0, len(text), _WINDOW):
            window = text[offset : offset + _WINDOW + _PREFIX]
            for _, first, last in self._automaton.find_matches_as_indexes(window, overlapping=True):
                start, end = offset + first, offset + last
                found_in_last_window = offset and last <= _PREFIX
                if found_in_last_window or (spans and spans[-1][0] <= start and end <= spans[-1][1]):
                    continue
                if end - start == _PREFIX and self._long:
                    end = max(end, start + self._agreement(text, start))
                while spans and start < spans[-1][1]:
                    earlier = spans.pop()
                    start, end = min(start, earlier[0]), max(end, earlier[1])
                spans.append((start, end))
        return spans

    def _agreement(self, text: str, start: int) -> int:
        """The most characters from `start` on that also begin a long text."""

        def departs(length: int) -> bool:
            piece = text[start : start + length]
            place = bisect_left(self._long, piece)
            return len(piece) < length or place == len(self._long) or not self._long[place].startswith(piece)

        limit = 2 * _PREFIX
        while not departs(limit):
            limit *= 2
        return bisect_left(range(limit), True, key=departs) - 1
