"""Measures how often the evidence check accepts QuoteSum's marked quotes, and rejects them once they are changed.

Usage: python benchmarks/evidence.py ANSWERS.jsonl

QuoteSum's writers marked each span that they copied as `[ SOURCE words ]`. Each span is cited against all the
titled passages of its question. A changed word is drawn from the distinct words of all passages, and a changed
number differs in one digit. A change that happens to give another true quote still counts as a miss.
"""

import argparse
import json
import random
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from rolemesh_agents.guards.evidence import check_evidence

TARGET = 0.98
MARKED = re.compile(r"\[ (\d+) (.*?) ?\]")
WORD = re.compile(r"[^\W\d_]+")


def marked_quotes(path: Path) -> Iterator[tuple[list[dict[str, str]], str, str]]:
    for line in path.read_text(encoding="utf-8").splitlines():
        row = json.loads(line)
        passages = [
            {"id": key, "title": row[key.replace("source", "title")], "text": text}
            for key, text in row.items()
            if re.fullmatch(r"source\d+", key) and text
        ]
        for number, quote in MARKED.findall(row["summary"]):
            yield passages, f"source{number}", quote


def change(quote: str, part: re.Pattern[str], choices: list[str], rng: random.Random) -> str | None:
    if not (matches := list(part.finditer(quote))):
        return None
    match = rng.choice(matches)
    other = next(each for each in rng.sample(choices, 2) if each.casefold() != match[0].casefold())
    return quote[: match.start()] + other + quote[match.end() :]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("answers", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--misses", action="store_true", help="print each quote that was judged wrongly")
    arguments = parser.parse_args()
    rng = random.Random(arguments.seed)
    results: dict[str, list[bool]] = {}
    quotes = list(marked_quotes(arguments.answers))
    texts = {passage["text"] for passages, _, _ in quotes for passage in passages}
    words = sorted({word for text in texts for word in WORD.findall(text.casefold())})
    for passages, source, quote in quotes:
        for label, text, should_pass in [
            ("accepted as marked", quote, True),
            ("rejected with a word changed", change(quote, WORD, words, rng), False),
            ("rejected with a number changed", change(quote, re.compile(r"\d"), list("0123456789"), rng), False),
        ]:
            if text is not None:
                passed = not check_evidence(text, [{"source": source, "quote": text}], passages, [])
                results.setdefault(label, []).append(passed == should_pass)
                if arguments.misses and passed != should_pass:
                    print(f"not {label}: {text!r}", file=sys.stderr)
    for label, right in results.items():
        print(f"{label}: {sum(right)} of {len(right)} ({sum(right) / len(right):.1%})")
    return 0 if results and all(sum(right) >= TARGET * len(right) for right in results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
