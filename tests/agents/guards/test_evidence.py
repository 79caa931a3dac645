from typing import Any

import pytest

from rolemesh_agents.guards.evidence import check_evidence

INPUT = {"ticket": "I paid 75 on Monday. See handbook.", "notes": {"memo9": "Call back soon."}}
FEES = "The “Gold” fee is $1,200 — you can’t waive it.\nCafé rates rose 120.5% at -4 degrees."
RESULTS = [
    (
        "search",
        [{"id": "kb-17", "title": "Fees", "text": FEES}, {"id": 404, "text": "退款将在３０天内到账，手续费为8元。"}],
    ),
    ("find_order", {"total": 42.5, "state": "shipped", "carrier": "Post"}),
    ("find_order", "Order not found"),
]


def cite(source: Any, quote: Any, output: Any = "Done.") -> list[str]:
    return check_evidence(output, [{"source": source, "quote": quote}], INPUT, RESULTS)


@pytest.mark.parametrize(
    ("source", "quote"),
    [
        ("kb-17", 'the "gold" fee is $1,200 - you can\'t waive it'),
        ("fees", "...waive it. Cafe\u0301   rates!"),
        (404, "30 天内到账,手续费"),
        ("404", "「退款将在３０天内到账。」"),
        ("search", "rose 120.5%"),
        ("find_order", "42.5"),
        ("find_order", "not found"),
        ("memo9", "Call back"),
        ("input", "I paid 75"),
    ],
)
def test_accepts_a_quote_that_differs_only_in_form(source: Any, quote: str) -> None:
    assert cite(source, quote) == []


@pytest.mark.parametrize(
    ("source", "quote", "expected"),
    [
        ("handbook", "See handbook", 'which you were not given. You can cite, for example, "kb-17", "404"'),
        (None, "fee", "names no source"),
        ("kb-17", " ... ", "has no quote"),
        ("kb-17", None, "has no quote"),
        ("kb-17", "I paid 75", 'is not in "kb-17"'),
        ("kb-17", "old” fee", "is not in"),
        ("kb-17", "you can", "is not in"),
        ("kb-17", "fee is $1", "is not in"),
        ("kb-17", "rose 120", "is not in"),
        ("kb-17", "4 degrees", "is not in"),
        ("kb-17", "$1,200%", "is not in"),
        ("kb-17", "wa ive it", "is not in"),
        ("find_order", "shipped Post", "is not in"),
        (404, "0天内到账", "is not in"),
    ],
)
def test_says_what_is_wrong_with_a_citation(source: Any, quote: Any, expected: str) -> None:
    (problem,) = cite(source, quote)
    assert expected in problem


@pytest.mark.parametrize(("citations", "expected"), [([], "no citations"), (["kb-17"], "names no source")])
def test_needs_citations_of_the_right_shape(citations: list[Any], expected: str) -> None:
    (problem,) = check_evidence("Done.", citations, INPUT, RESULTS)
    assert expected in problem


@pytest.mark.parametrize(
    "output",
    [
        "1200, 1,200.00 or １２００; you paid 75.",
        {"fee": 1200.0, "cold": -4, "waived": True, "confidence": 0.9, "evidence": [{"page": 3}]},
        "It rose 120.50% [1][2, 3] 【5】 [404], says memo9.",
        "Steps:\n1. Pay\n2) Wait\n3、完成",
        ["1. Pay", "2. Wait"],
    ],
)
def test_accepts_numbers_that_were_received_or_claim_nothing(output: Any) -> None:
    assert cite("kb-17", "fee", output) == []


@pytest.mark.parametrize(
    ("output", "number"),
    [
        ("It is 12.", "12"),
        ("It is 200", "200"),
        ("It is 120", "120"),
        ("It is -75", "-75"),
        ("It is .75", "0.75"),
        ("需要３０天", "30"),
        ("Wait 9 days", "9"),
        ("It is [500]", "500"),
        ("Days to wait: 14. Sorry.", "14"),
        ({"parts": [{"confidence": 42.5}]}, "42.5"),
        ({"2031": "the year"}, "2031"),
    ],
)
def test_refuses_a_number_that_is_in_no_cited_source(output: Any, number: str) -> None:
    (problem,) = cite("kb-17", "fee", output)
    assert problem.startswith(f"The number {number} is not")


def test_the_name_of_a_source_is_not_a_claim() -> None:
    citations = [{"source": "Annual report 2019", "quote": "Sales rose"}]
    assert (
        check_evidence("See Annual Report 2019.", citations, None, [("f", {"Annual report 2019": "Sales rose"})]) == []
    )


def test_a_flood_of_problems_is_cut_short() -> None:
    problems = check_evidence("Done.", [{"source": "x", "quote": "y"}] * 50, INPUT, RESULTS)
    assert problems[20:] == ["30 more citations have problems."]
