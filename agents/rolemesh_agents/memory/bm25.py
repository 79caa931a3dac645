"""This module ranks texts by BM25. Chinese, Japanese and Korean are cut into overlapping pairs of characters."""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator

_K1, _B = 1.2, 0.75
_CJK = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U000323af"
_MARKS = "\u0300-\u036f\u0900-\u0963\u0966-\u0dff"
_RUNS = re.compile(rf"([{_CJK}]+)|((?:[^\W_{_CJK}]|[{_MARKS}])+)")
_COMMON = re.compile(
    "a|an|and|are|as|at|be|but|by|can|do|does|for|from|has|have|how|i|if|in|is|it|me|my|of|on|or|s|so|t|that|the|this"
    "|to|was|we|what|which|who|with|you|your|[的了是在我你他她它们吗呢吧啊和有这那个么什不一]+"
)


def terms(text: str) -> Iterator[str]:
    for run, word in _RUNS.findall(unicodedata.normalize("NFKC", text).casefold()):
        found = [*run, *(run[at : at + 2] for at in range(len(run) - 1))] if run else [word]
        yield from (_singular(term) for term in found if not _COMMON.fullmatch(term))


def _singular(word: str) -> str:
    if len(word) > 4 and word.endswith("ies"):
        return word[:-3] + "y"
    if word.endswith(("sses", "xes", "shes")):
        return word[:-2]
    return word[:-1] if len(word) > 3 and word.endswith("s") and not word.endswith("ss") else word


class Bm25:
    """This is a BM25 index to which texts are added, and from which they are removed, one at a time."""

    def __init__(self) -> None:
        self._postings: defaultdict[str, dict[str, int]] = defaultdict(dict)
        self._texts: dict[str, tuple[int, tuple[str, ...]]] = {}
        """Each text's length and distinct terms, by the text's name."""
        self._length = 0

    def add(self, name: str, text: str) -> None:
        self.remove(name)
        counts = Counter(terms(text))
        self._texts[name] = counts.total(), tuple(counts)
        self._length += counts.total()
        for term, count in counts.items():
            self._postings[term][name] = count

    def remove(self, name: str) -> None:
        length, own = self._texts.pop(name, (0, ()))
        self._length -= length
        for term in own:
            del self._postings[term][name]
            if not self._postings[term]:
                del self._postings[term]

    def scores(self, query: str) -> dict[str, float]:
        """The scores of the texts that share a term with the query."""
        scores: defaultdict[str, float] = defaultdict(float)
        for term in sorted(set(terms(query)) & self._postings.keys()):
            having = self._postings[term]
            mean = self._length / len(self._texts)
            rarity = math.log(1 + (len(self._texts) - len(having) + 0.5) / (len(having) + 0.5))
            for name, count in having.items():
                scores[name] += rarity * count * (_K1 + 1) / (count + _K1 * (1 - _B + _B * self._texts[name][0] / mean))
        return scores
