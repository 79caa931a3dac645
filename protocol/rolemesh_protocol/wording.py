"""These helpers build the phrases that error messages share."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches
from itertools import islice


def shorten(text: str, most: int = 60) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."


def listing(names: Collection[str], *, most: int = 20, total: int | None = None) -> str:
    """Join the first `most` names with commas, and say how many more there are."""
    more = (total or len(names)) - most
    return ", ".join(map(shorten, islice(names, most))) + (f" and {more:,} more" if more > 0 else "")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def alternatives(words: Iterable[str]) -> str:
    """Join the words like "a, b or c"."""
    return " or ".join(", ".join(words).rsplit(", ", 1))


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return "Did you mean ...?" with the closest known name, or an empty string if no name is close."""
    by_lower = {each.lower(): each for each in known if len(each) <= 100}
    close = get_close_matches(name[:100].lower(), by_lower, n=1, cutoff=0.65)
    return f"Did you mean {by_lower[close[0]]!r}?" if close else ""


def suggest_or_list(name: str, known: Collection[str]) -> str:
    """Advise after a sentence that says what has no such name."""
    return suggestion(name, known) or f"It has: {listing(known) or 'none'}"


def choose(name: str, known: Collection[str], otherwise: str = "") -> str:
    """Advise on a name that is not among the known ones. `otherwise` is the advice if no names are known."""
    return suggestion(name, known) or (f"Choose from {listing(known)}" if known else otherwise)


def kind_of(value: object) -> str:
    """Name a JSON value's type in words that need no knowledge of Python."""
    if value is None:
        return "null"
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int | float):
        return "a number"
    if isinstance(value, str):
        return "text"
    return "a list" if isinstance(value, list | tuple) else "an object"
