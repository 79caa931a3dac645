"""This module finds the numbers in a text, so that the evidence check can compare them by value."""

import re
from collections.abc import Collection, Iterable, Iterator
from decimal import Decimal

from rolemesh_agents.guards.quotes import LETTER, MINUS, POINT, fold

_GROUPED = r"\d{1,3}(?:,\d{2}){0,6}(?:,\d{3})+(?!\d)"
_NUMBER = re.compile(rf"(?:(?P<minus>{MINUS})[$€£¥]?)?(?P<digits>(?:{_GROUPED}|\d+)(?:\.\d+)?|{POINT}\d+)")
_MARKER = re.compile(r"[\[【]([^\[\]【】]{1,200})[\]】]")
_FOOTNOTES = re.compile(r"\s*(?:\^|(?:source|doc|ref) ?)?\d{1,2}(?:\s*[-,;、]\s*\d{1,2})*\s*")
_LIST_NUMBER = re.compile(r"(?:^[ \t#*>-]*|(?<=[:;])[ \t]*|(?<=\.)[ \t]+)\(?(\d{1,3})(?:[.)](?!\d)|、)(?= *\S)", re.M)
_WORD = re.compile(rf"{LETTER}+(?:[-./:#?=&%]+{LETTER}+)*")


def numbers_in(text: str) -> Iterator[Decimal]:
    return _numbers(fold(text))


def claimed_numbers(texts: Iterable[str], names: Collection[str], cited: Collection[str]) -> Iterator[Decimal]:
    """The numbers that an answer states: not its list numbering, citation markers, or the names of its sources."""
    # A name that is only a number cannot be told from a claim, except inside a marker.
    phrases = [name for name in cited if re.search(r"\d", name) and has_letters(name) and not _WORD.fullmatch(name)]
    phrases.sort(key=len, reverse=True)
    phrase = re.compile(rf"(?<!{LETTER})(?:{'|'.join(map(re.escape, phrases)) or '(?!)'})(?![.,]?\d)")
    next_items = {1}

    def list_number(match: re.Match[str]) -> str:
        if int(match[1]) not in next_items:
            return match[0]
        next_items.add(int(match[1]) + 1)
        return " "

    def marker(match: re.Match[str]) -> str:
        is_marker = _FOOTNOTES.fullmatch(match[1]) or all(name.strip() in names for name in match[1].split(","))
        return " " if is_marker else match[0]

    def word(match: re.Match[str]) -> str:
        return " " if match[0] in names and has_letters(match[0]) else match[0]

    for text in texts:
        text = _MARKER.sub(marker, _LIST_NUMBER.sub(list_number, fold(text)))
        yield from _numbers(_WORD.sub(word, phrase.sub(" ", text)))


def has_letters(text: str) -> bool:
    return any(map(str.isalpha, text))


def _numbers(folded: str) -> Iterator[Decimal]:
    for match in _NUMBER.finditer(folded):
        yield Decimal(("-" if match["minus"] else "") + match["digits"].replace(",", ""))
