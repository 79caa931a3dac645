"""Splits text into the terms that the roles match on."""

import re
import unicodedata
from itertools import pairwise

_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # Chinese and Japanese put no spaces between words
_RUN = re.compile(rf"([{_UNSPACED}]+)|([^\W_{_UNSPACED}]+)")
_ENDING = re.compile(r"(?<=\w{3})(ing|ed|(?<!s)s)$")
_COMMON = """
    a about after again ago all also am an and any anything are as at be because been before being but by
    can cannot cant could did didnt do does doesnt dont for from get go going got had has hasnt have havent
    hello help here hi how i id if im in into is isnt it its ive just know last like me much must my need
    no not nothing now of off on one only or our out please say says should since so some still tell than
    thank thanks that the their them then there theres these they this to too up us want was wasnt we were
    what whats when where which while who why will with wont would yet you your
"""
_STOP_WORDS = frozenset(_COMMON.split())


def words(text: str) -> list[str]:
    """Lower-case words. In a script without spaces, each pair of neighbouring characters is a word."""
    plain = unicodedata.normalize("NFKC", text).casefold().replace("'", "").replace("’", "")
    found: list[str] = []
    for unspaced, word in _RUN.findall(plain):
        found += [a + b for a, b in pairwise(unspaced)] or [unspaced or word]
    return found


def topic_words(text: str) -> set[str]:
    """The words that say what a text is about, without their English endings."""
    return {_stem(word) for word in words(text) if word not in _STOP_WORDS and not word.isdigit()}


def _stem(word: str) -> str:
    return _ENDING.sub("", word).removesuffix("e")


def features(text: str) -> list[str]:
    """Words, pairs of words, and runs of three letters, which survive typos and inflection."""
    found = words(text)
    pairs = [f"{a} {b}" for a, b in pairwise(found)]
    marked = [f"<{word}>" for word in found]
    return found + pairs + ["#" + word[i : i + 3] for word in marked for i in range(len(word) - 2)]
