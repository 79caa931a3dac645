"""Assembles a reply from the retrieved articles' own sentences. Each paragraph cites its article."""

from contracts import HOLDING_REPLY, Article, Brief, Draft
from terms import topic_words

from rolemesh import Result

SENTENCES_FROM_BEST = 3
SENTENCES_FROM_OTHERS = 1
MAX_QUOTED_CHARS = 300


def draft(brief: Brief) -> Result[Draft]:
    if not brief.articles:
        return Result(output=Draft(reply=HOLDING_REPLY), summary="No article to answer from.")

    topics = topic_words(brief.text)
    question = " ".join(brief.text.split())
    # A long message is left out, not cut: the compliance role would not recognise half of a card number.
    paragraphs = [f"> {question}"] if len(question) <= MAX_QUOTED_CHARS else []
    paragraphs.append("Thank you for your message. This is what our help centre says.")
    evidence = []
    for rank, article in enumerate(brief.articles):
        passage = _passage(article, topics, SENTENCES_FROM_OTHERS if rank else SENTENCES_FROM_BEST)
        paragraphs.append(f"{' '.join(passage)} [help/{article.id}]")
        evidence += [{"source": article.id, "quote": sentence} for sentence in passage]
    return Result(
        output=Draft(reply="\n\n".join(paragraphs)),
        evidence=evidence,
        summary=f"Answered from {', '.join(article.title for article in brief.articles)}.",
    )


def _passage(article: Article, topics: set[str], length: int) -> list[str]:
    """Return the adjacent sentences that share most words with the ticket, so that `then` and `it` make sense."""
    passages = [article.sentences[i : i + length] for i in range(max(1, len(article.sentences) - length + 1))]
    return max(passages, key=lambda passage: len(topics & topic_words(" ".join(passage))))
