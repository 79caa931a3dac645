"""The support example's handlers, called as plain Python."""

import importlib
import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pytest

from tests.support.paths import ROOT

EXAMPLE = ROOT / "examples" / "support"
SAMPLES = [json.loads(line)["text"] for line in (EXAMPLE / "tickets.jsonl").read_bytes().splitlines()]
ARTICLE = {"id": "fees", "title": "Fees", "sentences": ["Cards are free.", "Cheques cost a pound."]}
GOOD_DRAFT = "Cards are free. [help/fees]"

Call = Callable[..., Any]


@pytest.fixture
def support(monkeypatch: pytest.MonkeyPatch) -> Iterator[SimpleNamespace]:
    """The example's modules, forgotten afterwards because other meshes may use the same names."""
    monkeypatch.syspath_prepend(EXAMPLE)
    monkeypatch.delenv("SUPPORT_HISTORY", raising=False)
    names = [path.stem for path in EXAMPLE.glob("*.py")]
    for name in names:
        monkeypatch.delitem(sys.modules, name, raising=False)
    yield SimpleNamespace(**{name: importlib.import_module(name) for name in names})
    for name in names:
        del sys.modules[name]


@pytest.fixture
def classifier_for(support: Any, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Call:
    def build(history: str | None = None) -> Call:
        if history is not None:
            (tmp_path / "mine.csv").write_bytes(history.encode())
            monkeypatch.chdir(tmp_path)
            monkeypatch.setenv("SUPPORT_HISTORY", "mine.csv")
        classifier = support.classifier.Classifier()
        return lambda text: classifier(support.contracts.Ticket(text=text))

    return build


@pytest.fixture
def check(support: Any) -> Call:
    def verdict(reply: str, articles: Any = (ARTICLE,)) -> Any:
        return support.compliance.check(support.contracts.Submission(reply=reply, articles=articles)).output

    return verdict


@pytest.fixture
def answer(support: Any, check: Call) -> Call:
    retriever = support.retriever.Retriever()

    def verdict(text: str) -> Any:
        articles = retriever.search(text)
        draft = support.drafter.draft(support.contracts.Brief(text=text, articles=articles))
        return check(draft.output.reply, articles)

    return verdict


def test_sample_tickets_get_their_intents(classifier_for: Call) -> None:
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(classifier_for(), SAMPLES))
    assert [result.output.label for result in results] == [
        *("lost_card", "card_delivery", "forgotten_pin", "duplicate_charge", "missing_refund"),
        *("cash_machine", "foreign_fees", "change_details", "sign_in", "declined_payment"),
        *("unknown", "unknown"),
    ]
    assert all(result.confidence >= 0.5 and result.evidence for result in results[:10])


@pytest.mark.parametrize("text", ["我的卡丢了", "???", "🙂", "Is it you?", "\ud800"], ids=ascii)
def test_unfamiliar_text_is_not_guessed_at(support: Any, classifier_for: Call, answer: Call, text: str) -> None:
    result = classifier_for()(text)
    assert (result.output.recognised, result.confidence) == (False, 0)
    assert answer(text).reply == support.contracts.HOLDING_REPLY


def test_one_familiar_word_gives_little_confidence(classifier_for: Call) -> None:
    assert classifier_for()("Recommend sourdough recipes for a holiday picnic").confidence < 0.5


def test_a_chinese_history_saved_by_a_spreadsheet_works(classifier_for: Call) -> None:
    classify = classifier_for("\ufeffCategory;Text\r\n挂失;我的银行卡丢了\r\n\r\n退款;商家的退款还没到账\r\n")
    assert classify("退款什么时候到账？").output.label == "退款"
    assert classify("卡丢了怎么办").evidence == [{"source": "mine.csv:2", "quote": "我的银行卡丢了"}]


def test_a_category_typed_two_ways_is_one(classifier_for: Call) -> None:
    classify = classifier_for("text,category\nstolen purse,Lost \ncard gone,lost\nno wallet,lost\n")
    assert classify("stolen purse").output.label == "lost"


@pytest.mark.parametrize(
    ("history", "message"),
    [
        ("text,label\nhi,a\n", "line 1: no column is named 'category'"),
        ("text,category\nhi,a\nho,\n", "line 3: the row has no category"),
        ("text,category\nhi, there,a\n", "line 2: the row has 3 cells"),
        ("text,category\n?,a\n", "no text holds a word"),
        ("", "empty"),
    ],
)
def test_a_bad_history_is_refused(classifier_for: Call, history: str, message: str) -> None:
    with pytest.raises(ValueError, match=f"SUPPORT_HISTORY: mine.csv.*{message}"):
        classifier_for(history)


def test_sample_tickets_are_answered_from_their_articles(answer: Call) -> None:
    assert [answer(text).cited for text in SAMPLES] == [
        *(["lost-card"], ["card-delivery"], ["forgotten-pin"], ["duplicate-charge"], ["refunds"]),
        *(["cash-machines"], ["spending-abroad"], ["personal-details"], ["signing-in"], [], [], []),
    ]


def test_the_reply_holds_the_sentences_that_answer(answer: Call) -> None:
    reply = answer("What is the most I can withdraw a day at an ATM, in pounds?").reply
    assert "You can withdraw up to 400 pounds a day. [help/cash-machines]" in reply


def test_every_article_passes_compliance(support: Any, check: Call) -> None:
    articles = [support.retriever.read_article(path)[0] for path in (EXAMPLE / "help").glob("*.md")]
    reply = "\n\n".join(f"{' '.join(article.sentences)} [help/{article.id}]" for article in articles)
    assert len(check(reply, articles).cited) == len(articles) > 10


@pytest.mark.parametrize(
    ("text", "rule"),
    [
        ("Card 4111-1111-1111-1111 12 29 was declined at checkout", "card_number"),
        ("Card ４１１１１１１１１１１１１１１１ was declined at checkout", "card_number"),
        ("My PIN is 4821 and it is blocked", "secret"),
        ("My password was hunter2 and I cannot log in", "secret"),
    ],
)
def test_a_customers_secret_is_never_sent_back(support: Any, answer: Call, text: str, rule: str) -> None:
    verdict = answer(text)
    assert [finding.rule for finding in verdict.findings] == [rule]
    assert (verdict.reply, verdict.cited) == (support.contracts.HOLDING_REPLY, [])


@pytest.mark.parametrize(
    ("draft", "rules"),
    [
        (f"We will refund you today.\n\n{GOOD_DRAFT}", ["promise"]),
        (f"Please send us your PIN.\n\n{GOOD_DRAFT}", ["secret_request"]),
        ("Cards are free.", ["no_citation"]),
        ("Cards are free. [help/loans]", ["unknown_citation"]),
        ("Cheques are free. [help/fees]", ["unsupported"]),
        (f"Never share your PIN.\n\n{GOOD_DRAFT}", []),
        (f"> You guaranteed it, see [help/loans]\n\n{GOOD_DRAFT}", []),
        (f"> Order 4111111111111112, wrong PIN 3 times\n\n{GOOD_DRAFT}", []),
    ],
)
def test_compliance_rules(check: Call, draft: str, rules: list[str]) -> None:
    verdict = check(draft)
    assert [finding.rule for finding in verdict.findings] == rules
    assert (verdict.reply == draft) == (not rules)


def test_light_roles_do_not_load_the_search_libraries() -> None:
    code = "import sys, compliance, drafter; print({'numpy', 'bm25s'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=EXAMPLE, text=True) == "set()\n"
