"""Finds the help articles that fit a ticket, by BM25."""

import re
from pathlib import Path

import bm25s
from contracts import Article, Articles, Ticket
from terms import topic_words

from rolemesh import Context, Result

HELP_CENTRE = Path(__file__).with_name("help")
MAX_ARTICLES = 2
HEADING_WEIGHT = 3
MIN_SCORE = 1.6
"""One word that many articles share, such as `card`, scores less than this."""
MIN_SHARE_OF_BEST = 0.8
CHARS_READ = 4_000

_ARTICLE = re.compile(r"# (?P<title>.+)\n\s*(?:Keywords:(?P<keywords>.*)\n)?\s*(?P<body>\S(?s:.*))")


class Retriever:
    """The retriever role. It builds its index once, and calls only read it, so threads can share it."""

    def __init__(self) -> None:
        self._articles: list[Article] = []
        self._headings: list[set[str]] = []
        documents = []
        for path in sorted(HELP_CENTRE.glob("*.md")):
            article, heading = read_article(path)
            self._articles.append(article)
            self._headings.append(heading)
            body = [word for sentence in article.sentences for word in topic_words(sentence)]
            documents.append(list(heading) * HEADING_WEIGHT + body)
        if not documents:
            raise ValueError(f"{HELP_CENTRE} has no articles. Add Markdown files to it")
        self._index = bm25s.BM25()
        self._index.index(documents, show_progress=False)

    async def __call__(self, ticket: Ticket, ctx: Context) -> Result[Articles]:
        """A follow-up may name no topic. It then gets the articles of the thread's latest ticket that did."""
        turns = (await ctx.memory.conversation()).turns
        earlier = [turn.input for turn in reversed(turns) if turn.workflow == "answer"]
        # A very long input is remembered as text.
        texts = [ticket.text, *(each["text"] if isinstance(each, dict) else each for each in earlier)]
        articles = next(filter(None, map(self.search, texts)), [])
        return Result(
            output=Articles(articles=articles),
            evidence=[{"source": article.id, "quote": article.sentences[0]} for article in articles],
            summary=", ".join(article.title for article in articles) or "No article fits.",
        )

    def search(self, text: str) -> list[Article]:
        topics = topic_words(text.strip()[:CHARS_READ])
        return self._fitting(topics) if topics else []

    def _fitting(self, topics: set[str]) -> list[Article]:
        """An article fits when it scores well, and its title or keywords name something in the ticket."""
        scores = self._index.get_scores(sorted(topics))
        floor = max(MIN_SCORE, MIN_SHARE_OF_BEST * scores.max())
        fitting = [p for p, heading in enumerate(self._headings) if scores[p] >= floor and heading & topics]
        fitting.sort(key=lambda p: -scores[p])
        return [self._articles[p] for p in fitting[:MAX_ARTICLES]]


def read_article(path: Path) -> tuple[Article, set[str]]:
    """An article, and the words of its title and keywords."""
    parts = _ARTICLE.match(path.read_text(encoding="utf-8-sig").lstrip())
    if not parts:
        raise ValueError(f"{path}: an article is a line '# Title', then its text")
    sentences = re.split(r"(?<=[.!?]) |(?<=[。！？])(?=.)", " ".join(parts["body"].split()))
    article = Article(id=path.stem, title=parts["title"].strip(), sentences=[s.strip() for s in sentences])
    return article, topic_words(f"{article.title} {parts['keywords'] or ''}")
