"""Checks a draft, whoever wrote it. A draft with any finding is replaced by a holding reply.

Findings never repeat the text that they found, since it may be a secret.
"""

import re
import unicodedata
from collections.abc import Iterator

from contracts import HOLDING_REPLY, Article, Finding, Submission, Verdict

from rolemesh import Result

_SECRET = r"(?:pin|password|passcode|cvv|cvc|security code|one-time code)"
_CITATION = re.compile(r"\[help/([^\]\n]+)\]")
_DIGITS = re.compile(r"\d+(?:[ .-]\d+)*")
_SECRET_VALUE = re.compile(
    rf"\b{_SECRET}(?: number| code)?(?:\s*(?:is|was|to|[:=]))*[\s\"'(]*(?=\S{{4}})\S*\d"
    r"|\b(?:password|passcode)\s*[:=]\s*\S",
    re.IGNORECASE,
)
_PROMISE = re.compile(
    r"\b(?:guarantee[ds]?|we promise|(?:will|we'll|you'll) (?:definitely|certainly)"
    r"|(?:we will|we'll) (?:refund|reimburse|compensate)"
    r"|(?:you will|you'll) (?:be (?:refunded|reimbursed)|get (?:your money back|a (?:full )?refund)))\b",
    re.IGNORECASE,
)
_SECRET_REQUEST = re.compile(
    r"\b(never |not |don't )?(?:send|tell|give|share|provide|confirm|reply with|what is)\b"
    rf"[^.!?,;\n]{{0,40}}?\b{_SECRET}\b",
    re.IGNORECASE,
)


def check(submission: Submission) -> Result[Verdict]:
    if submission.sources is not None:
        submission = Submission(reply=_as_cited(submission.reply, submission.sources), articles=submission.articles)
    findings = [*_leaks(submission.reply), *_wording(submission.reply), *_citations(submission)]
    if findings:
        verdict = Verdict(reply=HOLDING_REPLY, cited=[], findings=findings)
        return Result(output=verdict, summary=f"Withheld: {', '.join(f.rule for f in findings)}.")
    cited = list(dict.fromkeys(_CITATION.findall(_own_words(submission.reply))))
    return Result(output=Verdict(reply=submission.reply, cited=cited, findings=[]), summary="Passed.")


def _as_cited(reply: str, sources: list[str]) -> str:
    """Make the reply one paragraph, so that the citations cover all of it. An empty reply cites nothing."""
    words = _CITATION.sub("", reply).split()
    return " ".join([*words, *(f"[help/{source}]" for source in dict.fromkeys(sources) if words)])


def _own_words(reply: str) -> str:
    """The reply without the lines that quote the customer."""
    return "\n".join(line for line in reply.split("\n") if not line.startswith(">"))


def _leaks(reply: str) -> Iterator[Finding]:
    text = unicodedata.normalize("NFKC", reply)
    if any(_holds_card_number(digits) for digits in _DIGITS.findall(text)):
        yield Finding(rule="card_number", message="the draft repeats a card number")
    if _SECRET_VALUE.search(text):
        yield Finding(rule="secret", message="the draft repeats a PIN, password or code")


def _holds_card_number(digits: str) -> bool:
    """Tries each span of groups, since an expiry date or an amount may stand next to the number."""
    groups = re.split(r"[ .-]", digits)
    spans = ("".join(groups[start : start + count]) for start in range(len(groups)) for count in range(1, 20))
    return any(13 <= len(span) <= 19 and _passes_luhn(span) for span in spans)


def _passes_luhn(number: str) -> bool:
    weighted = (int(digit) * (1 + place % 2) for place, digit in enumerate(reversed(number)))
    return sum(sum(divmod(value, 10)) for value in weighted) % 10 == 0


def _wording(reply: str) -> Iterator[Finding]:
    text = _own_words(reply).replace("’", "'")
    if _PROMISE.search(text):
        yield Finding(rule="promise", message="the draft promises an outcome")
    if any(not request[1] for request in _SECRET_REQUEST.finditer(text)):
        yield Finding(rule="secret_request", message="the draft asks for a PIN, password or code")


def _citations(submission: Submission) -> Iterator[Finding]:
    retrieved = {article.id: article for article in submission.articles}
    text = _own_words(submission.reply)
    if retrieved and not _CITATION.search(text):
        yield Finding(rule="no_citation", message="the draft cites no article")
    for paragraph in text.split("\n\n"):
        cited = _CITATION.findall(paragraph)
        if not set(cited) <= retrieved.keys():
            yield Finding(rule="unknown_citation", message="the draft cites an article that was not retrieved")
        elif cited and not _taken_from(_CITATION.sub("", paragraph), [retrieved[name] for name in cited]):
            yield Finding(rule="unsupported", message=f"the draft says something that {cited[0]} does not")


def _taken_from(paragraph: str, articles: list[Article]) -> bool:
    sentences = [sentence for article in articles for sentence in article.sentences]
    for sentence in sorted(sentences, key=len, reverse=True):
        paragraph = paragraph.replace(sentence, "")
    return not paragraph.strip()
