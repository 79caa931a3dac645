"""The handlers that mesh.yaml names. Their type hints are checked on every call."""

import re
from collections import Counter

from pydantic import BaseModel

from rolemesh import Context, PermanentError


class Document(BaseModel):
    text: str


class Candidate(BaseModel):
    sentence: str
    text: str


class Scored(BaseModel):
    sentence: str
    score: float


def split(document: Document) -> list[str]:
    """A plain function runs in a thread."""
    sentences = re.split(r"(?<=[.!?])\s+|(?<=[。！？])", document.text)
    if not document.text.strip():
        raise PermanentError("the text is empty")  # Any other exception would be retried.
    return [sentence.strip() for sentence in sentences if sentence.strip()]


async def score(candidate: Candidate, ctx: Context) -> Scored:
    """An async function shares one event loop with the worker's other tasks."""
    everywhere = Counter(_words(candidate.text))
    words = _words(candidate.sentence)
    ctx.log.info("scoring", words=len(words))
    return Scored(sentence=candidate.sentence, score=sum(everywhere[word] - 1 for word in words))


def _words(text: str) -> list[str]:
    return re.findall(r"\w{4,}", text.lower())
