import json
import random
from pathlib import Path

import pytest

from rolemesh_protocol.errors import Conflict
from rolemesh_protocol.redaction.blanking import Blanker, FieldFinder
from rolemesh_protocol.redaction.matching import Matcher
from tests.orchestrator.service.archive.payment_mesh import CARD, address, discard, order, payment_mesh, stored
from tests.support.cluster import json_lines, rolemesh
from tests.support.processes import until

TRACE = "Zo"
"""Is in every spelling of the card, and in no digest."""

LONG = " ".join(map(str, range(10_000)))


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    with payment_mesh(tmp_path_factory.mktemp("shop"), "redact: [card]") as mesh:
        yield mesh


def test_exports_are_redacted_at_once_and_the_store_on_request(mesh):
    run, approval = order(mesh, "asked")
    (child,) = (mesh.client.get(name) for name in run.export().runs if name != run.id)
    assert run.result() == f"Paid with {CARD}"
    assert TRACE not in run.export().encode().decode() + child.export().encode().decode()
    assert not run.redact("absent")
    steps = run.steps()

    words = ("runs", "redact", run.id, "--field", "card", "--json")
    done = rolemesh(*words, cwd=mesh.folder, env={"ROLEMESH_REDIS_URL": mesh.redis_url})

    assert json_lines(done.stdout) == [{"id": run.id, "redacted": True}], done.stderr
    assert TRACE not in stored(mesh)
    assert run.result() == "Paid with [redacted]"
    assert run.steps() == steps
    assert run.info().warnings == ("the run was redacted: card",)
    assert mesh.client.approval(approval).question == "Ship for [redacted]?"
    assert [entry.kind for entry in child.journal("do")] == ["model", "tool", "model"]
    with pytest.raises(Conflict, match="was redacted"):
        run.fork("last")


def test_a_failed_run_keeps_its_data_until_it_is_given_up_and_is_then_not_resumed(tmp_path):
    with payment_mesh(tmp_path, "redact: [card, code, at, message]\nredact_after: 10ms") as mesh:
        run = mesh.client.submit("picky", {"card": CARD, "needs": "never"})
        error = run.wait(30).error
        later = mesh.client.submit("echo", {"card": CARD})
        until(lambda: later.info().warnings)
        assert run.input()["card"] == CARD
        with pytest.raises(Conflict, match="open dead letter"):
            run.redact("card")

        discard(mesh, run)

        until(lambda: run.info().warnings)
        assert TRACE not in stored(mesh)
        assert run.info().error.code == error.code
        with pytest.raises(Conflict, match="was redacted"):
            run.resume()


def test_the_archive_never_sees_the_values(tmp_path):
    with payment_mesh(tmp_path, f"redact: [card]\narchive: {{url: '{tmp_path}/archive', after: 10ms}}") as mesh:
        run, _ = order(mesh, "archived")
        assert TRACE not in Path(until(lambda: address(mesh, run))).read_text("utf-8") + stored(mesh)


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
        assert [at for span in Matcher(wanted, prefix=6, window=7).spans(text) for at in range(*span)] == sorted(
            covered
        )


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
