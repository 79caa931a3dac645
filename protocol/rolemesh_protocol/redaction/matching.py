"""This module searches a text for many strings at once. It ignores case, and takes linear time."""

import re
from bisect import bisect_left
from collections.abc import Iterable

from ahocorasick_rs import AhoCorasick

_VARIANTS = {"ς": "σ", "ı": "i", "ſ": "s", "µ": "μ"}
_SURROGATE = re.compile("[\ud800-\udfff]")


def _fold(text: str) -> str:
    """Convert to lower case without moving any character, and replace lone surrogates, which the automaton refuses."""
    if text.isascii():
        return text.lower()
    text = text.replace("İ", "i").lower()  # This is the only letter whose lower case is longer.
    for variant, letter in _VARIANTS.items():
        text = text.replace(variant, letter)
    return _SURROGATE.sub("\ufffd", text)


class Matcher:
    """A matcher finds copies of the wanted strings. It finds a long one by its prefix, and then extends the match."""

    def __init__(self, wanted: Iterable[str], prefix: int = 64, window: int = 16_384) -> None:
        """The automaton holds only `prefix` characters of each string, because it needs much memory for each.

        One search covers `window` characters. Each may end up to `prefix` matches, so this bounds a search's result.
        """
        self._prefix = prefix
        self._window = window
        folded = set(map(_fold, wanted))
        self._long = sorted(text for text in folded if len(text) > self._prefix)
        self._automaton = AhoCorasick({text[: self._prefix] for text in folded}, store_patterns=False)

    def spans(self, text: str) -> list[tuple[int, int]]:
        """Return the start and end of each copy, in order. Copies that overlap are one span."""
        text = _fold(text)
        spans: list[tuple[int, int]] = []
        for offset in range(0, len(text), self._window):
            window = text[offset : offset + self._window + self._prefix]
            for _, first, last in self._automaton.find_matches_as_indexes(window, overlapping=True):
                start, end = offset + first, offset + last
                found_in_last_window = offset and last <= self._prefix
                if found_in_last_window or (spans and spans[-1][0] <= start and end <= spans[-1][1]):
                    continue
                if end - start == self._prefix and self._long:
                    end = max(end, start + self._longest_prefix(text, start))
                while spans and start < spans[-1][1]:
                    earlier = spans.pop()
                    start, end = min(start, earlier[0]), max(end, earlier[1])
                spans.append((start, end))
        return spans

    def _longest_prefix(self, text: str, start: int) -> int:
        """Return the length of the longest stretch from `start` on that is also the beginning of a long string."""

        def is_too_long(length: int) -> bool:
            piece = text[start : start + length]
            place = bisect_left(self._long, piece)
            return len(piece) < length or place == len(self._long) or not self._long[place].startswith(piece)

        limit = 2 * self._prefix
        while not is_too_long(limit):
            limit *= 2
        return bisect_left(range(limit), True, key=is_too_long) - 1
