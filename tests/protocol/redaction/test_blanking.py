"""The values of named fields are found and blanked, together with their copies."""

import json
import random

import pytest

from rolemesh_protocol.redaction.blanking import Blanker, FieldFinder
from rolemesh_protocol.redaction.matching import Matcher

LONG = " ".join(map(str, range(10_000)))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([{"a": [{"PIN": {"x": [4821, "abc"]}}]}, 4821, "ABC!"], [{"a": [{"PIN": "#"}]}, "#", "#!"]),
        (['So: {"pin": "only here", "n": 1}', "only here"], ['So: {"pin": "#", "n": 1}', "#"]),
        (["{'pin': 'it\\'s'} and", '{"pin": "cut of'], ["{'pin': \"#\"} and", '{"pin": "#"']),
        (json.dumps({"body": json.dumps({"pin": "deep"})}), json.dumps({"body": json.dumps({"pin": "#"})})),
        ([{"pin": "a&b é"}, "a%26b+%C3%A9 a&amp;b é a&b \\u00e9", {"a&b é": 1}], [{"pin": "#"}, "# # #", {"#": 1}]),
        ([{"pin": 7}, {"pin": None}, "7 days", 7], [{"pin": "#"}, {"pin": None}, "7 days", 7]),
        (["{'pin': {'a': 'two', 'b': [1234, None]}} x", "two 1234 None"], ["{'pin': \"#\"} x", "# # None"]),
        (['{"pin": ["first", "second", "thi', "second"], ['{"pin": "#"', "#"]),
        ([{"pin": ["abcd", "cdef"]}, "abcdef abcdabcd"], [{"pin": "#"}, "# ##"]),
        ([{"pin": "İzmir ΟΔΟΣ \ud800"}, "İ izmir οδοσ \ud800."], [{"pin": "#"}, "İ #."]),
        ([{"pin": LONG}, f"<{LONG}> <{LONG[:70]}…> {LONG[:9]}"], [{"pin": "#"}, f"<#> <#…> {LONG[:9]}"]),
        ([{"pin": "act"}, "[redacted] act"], [{"pin": "#"}, "# #"]),
    ],
)
def test_values_are_blanked_with_their_copies(given, expected):
    finder = FieldFinder(["pin"])
    assert finder.data(given) == given
    blanked = Blanker(["pin"], finder.secrets).data(given)
    assert json.dumps(blanked).replace("[redacted]", "#") == json.dumps(expected)


def test_the_matcher_finds_what_a_plain_search_finds():
    rng = random.Random(1)
    for _ in range(300):
        wanted = ["".join(rng.choices("abé", k=rng.randint(3, 6))) for _ in range(4)]
        text = "".join(rng.choices("aAbéÉ", k=60))
        places = ((start, each) for each in wanted for start in range(60) if text.lower().startswith(each, start))
        covered = {start + offset for start, each in places for offset in range(len(each))}
        spans = Matcher(wanted, prefix=6, window=7).spans(text)
        assert [at for span in spans for at in range(*span)] == sorted(covered)


def test_many_values_and_hostile_text_are_redacted_in_full():
    """With a regular expression of all values, or JSON's decoder at each field, this takes minutes."""
    emails = [f"user{number}@example.com" for number in range(10_000)]
    half = "a" * 100_000
    given = [repr([{"pin": email} for email in emails]), " ".join(emails), {"pin": f"{half}b{half}"}, half * 3]
    finder = FieldFinder(["pin"])
    finder.data(given)
    blanked = Blanker(["pin"], finder.secrets).data(given)
    assert "example" not in repr(blanked)
    assert blanked[1].split() == ["[redacted]"] * len(emails)
    assert blanked[3] == "[redacted]"
