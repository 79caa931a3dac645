"""This module decides whether a value counts as true, in `when` and in `not`, `and`, `or` and `if`."""

import re
from typing import Any

from rolemesh_protocol.errors import ExpressionError

_FALSE_WORDS = frozenset(
    (
        *("false", "f", "no", "n", "off", "disabled"),
        *("null", "none", "nil", "nan", "undefined", "n/a", "#n/a", "na", "\\n", "-", "[]", "{}"),
        # How spreadsheets save FALSE in other languages, and how their users write "no".
        *("falsch", "faux", "falso", "onwaar", "falsk", "falskt", "usann", "epätosi", "fałsz", "nepravda", "hamis"),
        *("yanliş", "yanlış", "ложь", "假", "nein", "non", "não", "nao", "nee", "nej", "nei", "nie", "ne", "hayır"),
        *("нет", "否", "不", "不是", "いいえ", "아니요", "아니오"),
    )
)
_TRUE_WORDS = frozenset(("true", "t", "yes", "y", "on", "1", "wahr", "vrai", "verdadero", "ja", "oui", "是"))
_ZERO = re.compile(r"[-+]?(0+([.,]0*)?|[.,]0+)%?")
_MAX_WORD_CHARS = 64
"""Longer text is not examined, so a test costs the same for text of any length."""


def is_true(value: Any) -> bool:
    """Return False for false, null, 0 and anything empty.

    Other text is true, which lets a condition ask whether a field was filled in. But text that a person reads as
    false, such as the cell FALSE of an untyped column, raises ExpressionError.
    """
    if read_as_boolean(value) is False:
        raise ExpressionError(
            f"{value!r} is text, and any text that is not empty would count as true. Give the field or column "
            "a type in the `input` schema, such as {type: boolean}, or compare it, like `== 'TRUE'` or `!= ''`. "
            "To fall back on another value only if it is empty, write `| default(other, true)`"
        )
    return bool(value)


def read_as_boolean(value: Any) -> bool | None:
    """Return the boolean that a person would read in this text, or None if the value is not such text."""
    if not (isinstance(value, str) and 0 < len(value) <= _MAX_WORD_CHARS):
        return None
    word = value.strip().lower()
    if not word or word.rstrip(".") in _FALSE_WORDS or _ZERO.fullmatch(word):
        return False
    return True if word in _TRUE_WORDS else None
