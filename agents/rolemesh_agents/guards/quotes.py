"""This module normalises a quote and its source, so that the evidence check can compare them.

Text becomes its words, numbers and signs with one space around each. A substring of that form begins and ends
where a word does, whatever the spacing of the original.
"""

import re
import unicodedata

UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U0003ffff"
"""These scripts put no spaces between words. Each character counts as a word."""
LETTER = rf"[^\W{UNSPACED}]"
MINUS = rf"(?<!{LETTER})(?<![-%).])-(?=[$€£¥]?\.?\d)"
"""This matches a minus sign, but not the hyphen of 3-5 or of A-12."""
POINT = rf"(?<!{LETTER})(?<![.)\]\"'])\.(?=\d)"
"""This matches the decimal point that begins a number such as .5."""

_MARKS = "".join(chr(code) for code in range(0x300, 0xE00) if unicodedata.category(chr(code)).startswith("M"))
_TOKEN = re.compile(rf"(?:{LETTER}+|[{_MARKS}]|(?<=\d)[.,](?=\d)|(?<=n)'(?=t\b)|{MINUS}[$€£¥]?|{POINT})+|\S")
_TYPOGRAPHY = str.maketrans(
    dict.fromkeys("‘’‚‛′ʼ`´", "'")
    | dict.fromkeys("“”„‟″«»「」『』", '"')
    | dict.fromkeys("‐‑‒–—―−", "-")
    | dict.fromkeys("\u00ad\u200b\u200c\u200d\u200e\u200f\u2060\ufeff", "")
    | {"。": ". "}
)
# A space goes where NFKC would join two numbers into one: 10², 1½, and a Chinese comma between ordinary digits.
_BETWEEN_NUMBERS = re.compile(r"(?<=[0-9])(?=[²³¹⁰-⁹¼-¾⅐-⅞，])")
# Normalising a long run of accents at once takes quadratic time, so runs are cut into pieces.
_LONG_RUN = re.compile(r"((?:[^\w\x00-\x7f]|[\uff9e\uff9f]){32})")
_MEANINGFUL = "%‰"


def fold(text: str) -> str:
    """Remove differences of case, of Unicode form, and of the style of quotes and dashes."""
    text = _BETWEEN_NUMBERS.sub(" ", text).translate(_TYPOGRAPHY)
    text = "".join(unicodedata.normalize("NFKC", piece) for piece in _LONG_RUN.split(text))
    return text.casefold().translate(_TYPOGRAPHY)


def searchable(text: str) -> str:
    return f" {' '.join(_TOKEN.findall(fold(text)))} "


def normalised_quote(quote: str) -> str:
    """The text to look for in `searchable` text: the quote without the punctuation at its ends. It may be empty."""
    tokens = _TOKEN.findall(fold(quote))
    kept = [index for index, token in enumerate(tokens) if not _is_punctuation(token)]
    return f" {' '.join(tokens[kept[0] : kept[-1] + 1])} " if kept else ""


def _is_punctuation(token: str) -> bool:
    return len(token) == 1 and token not in _MEANINGFUL and unicodedata.category(token).startswith("P")
