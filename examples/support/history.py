"""Loads the labelled past tickets that the classifier learns from."""

import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from terms import words

from rolemesh import InvalidInput, read_rows

_BUNDLED = Path(__file__).with_name("history.csv")
_COLUMNS = ["text", "category"]


@dataclass(frozen=True)
class PastTicket:
    text: str
    category: str
    source: str


def load_history() -> list[PastTicket]:
    """Read the file that SUPPORT_HISTORY names, or the bundled one. Raises ValueError if it is unusable."""
    path = Path(os.environ.get("SUPPORT_HISTORY") or _BUNDLED)
    try:
        rows = read_rows(path, {"type": "object", "required": _COLUMNS})
    except InvalidInput as error:
        raise ValueError(f"SUPPORT_HISTORY: {error}") from None
    for row in rows:
        if row.error:
            raise ValueError(f"SUPPORT_HISTORY: {path}, {row.error}")
        for column in _COLUMNS:
            cell = row.value.get(column) if isinstance(row.value, dict) else None
            if not isinstance(cell, str) or not cell.strip():
                raise ValueError(
                    f"SUPPORT_HISTORY: {path}, line {row.line}: the row has no {column}. Fill it in or remove the row"
                )
    if not any(words(row.value["text"]) for row in rows):
        raise ValueError(f"SUPPORT_HISTORY: {path}: no text holds a word. Give the tickets' own text")
    spelling = _usual_spellings([row.value["category"] for row in rows])
    return [PastTicket(row.value["text"], spelling[row.value["category"]], f"{path.name}:{row.line}") for row in rows]


def _usual_spellings(categories: list[str]) -> dict[str, str]:
    """`Lost card ` and `lost card` are one category, spelled as most rows spell it."""
    usual: dict[str, str] = {}
    return {
        category: usual.setdefault(" ".join(category.casefold().split()), category.strip())
        for category, _ in Counter(categories).most_common()
    }
