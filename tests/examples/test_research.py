"""The research example, on a scripted model."""

import pytest

from rolemesh import RunFailed
from tests.examples.scripted import Example

OPENED, COST = "opened on 12 May 2019", "audited cost was 4.2 million pounds"
OUTLINE = [{"heading": "Opening", "question": "When?"}, {"heading": "Cost", "question": "How much?"}]


def notes(given):
    source = given["source"]
    evidence = [{"source": source["id"], "quote": source["text"]}]
    return {"evidence": evidence, "claim": "As quoted.", "relevant": "ferry" not in source["text"]}


def cited(text, source, quote):
    return {"evidence": [{"source": source, "quote": quote}], "text": text}


def section(given):
    if given["section"]["heading"] == "Opening":
        return cited(f"It {OPENED} [S1].\n# <b>", "S1", OPENED)
    return cited(f"Its {COST}.", "S1", COST)


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    usual = {"planner": [{"sections": OUTLINE}], "reader": [notes], "writer": [section]}
    ruling = {"set_aside": [{"source": "S2", "reason": "hearsay"}]}
    example = Example("research", tmp_path_factory.mktemp("research"), judge=[ruling], **usual)
    with example.harness:
        yield example


def test_the_report_follows_the_outline_and_says_what_became_of_each_source(example):
    output = example.run("research")
    assert output["report"].split("\n\n")[1:] == [
        "## Opening",
        rf"It {OPENED}. \# \<b\> [S1]",
        "## Cost",
        f"Its {COST}. [S1]",
        "## Sources",
        "- [S1] Town council, final accounts (cited)\n- [S2] A walker's blog (set aside: hearsay)\n"
        "- [S3] The Orrin Courier (not cited)\n- [S4] Ferry timetable (not relevant)\n",
    ]
    assert (output["answered"], [each["quote"] for each in output["evidence"]]) == (True, [OPENED, COST])


@pytest.mark.parametrize(
    ("written", "fault"),
    [
        (cited("It cost 9 million.", "S2", "it cost 9 million pounds"), "which you were not given"),
        (cited("It cost 9 million.", "S1", COST), "The number 9"),
        (cited("It opened.", "input", "Orrin Footbridge"), "pattern"),
    ],
)
def test_a_section_cannot_rest_on_what_was_set_aside_or_on_the_question(example, written, fault):
    with pytest.raises(RunFailed, match=f"invalid_output.*{fault}"):
        example.run("research", planner=[{"sections": OUTLINE[:1]}], writer=[written])


def test_a_source_that_is_misquoted_is_listed_as_unread_and_one_source_needs_no_judge(example):
    def reader(given):
        return notes(given if given["source"]["id"] == "S1" else {"source": given["source"] | {"text": "Invented."}})

    given = example.sample | {"documents": [{"text": each["text"]} for each in example.sample["documents"][:2]]}
    output = example.run("research", given, reader=[reader])
    assert output["sources"] == {"S1": "cited", "S2": "could not be read"}
    assert "judge" not in example.chats


def test_with_no_relevant_source_nothing_is_written(example):
    output = example.run("research", example.sample | {"documents": example.sample["documents"][3:]})
    assert (output["answered"], output["evidence"]) == (False, [])
    assert "writer" not in example.chats
