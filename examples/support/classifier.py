"""Names a ticket's intent by a vote among the past tickets most like it."""

from collections import defaultdict

import bm25s
import numpy as np
from contracts import Intent, Ticket
from history import load_history
from terms import features, topic_words

from rolemesh import Result

NEIGHBOURS = 20
SHARPNESS = 6
"""A neighbour's vote is its score, relative to the best, to this power."""
CHARS_READ = 4_000


class Classifier:
    """The classifier role. It builds its index once, and calls only read it, so threads can share it."""

    def __init__(self) -> None:
        self._history = load_history()
        self._vocabulary = topic_words("\n".join(past.text for past in self._history))
        self._index = bm25s.BM25()
        self._index.index([features(past.text) for past in self._history], show_progress=False)

    def __call__(self, ticket: Ticket) -> Result[Intent]:
        text = ticket.text.strip()[:CHARS_READ]
        topics = topic_words(text)
        familiar = len(topics & self._vocabulary)
        nearest = self._nearest(text) if familiar else []
        if not nearest:
            unknown = Intent(label="unknown", recognised=False)
            return Result(output=unknown, confidence=0, summary="No past ticket is like this one.")

        votes: defaultdict[str, float] = defaultdict(float)
        for position, likeness in nearest:
            votes[self._history[position].category] += likeness**SHARPNESS
        label = max(votes, key=votes.__getitem__)
        agreeing = [self._history[p] for p, _ in nearest if self._history[p].category == label]
        return Result(
            output=Intent(label=label, recognised=True),
            # A clear vote means little when it rests on a small part of what the ticket says.
            confidence=round(votes[label] / sum(votes.values()) * (familiar / len(topics)) ** 0.5, 3),
            evidence=[{"source": past.source, "quote": past.text[:300]} for past in agreeing[:3]],
            summary=f"{len(agreeing)} of the {len(nearest)} nearest past tickets are {label}.",
        )

    def _nearest(self, text: str) -> list[tuple[int, float]]:
        """Positions in the history, each with its score relative to the best."""
        scores = self._index.get_scores(features(text))
        best = np.argsort(-scores, kind="stable")[:NEIGHBOURS]
        return [(int(p), float(scores[p] / scores[best[0]])) for p in best if scores[p] > 0]
