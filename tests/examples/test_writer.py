"""The writer example, on a scripted model."""

import pytest

from rolemesh import RunFailed
from tests.examples.scripted import PASS, Example, revise

DRAFTS = ["We are closing for a while.", "The library is closed from 3 to 14 March, while its roof is replaced."]


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    example = Example("writer", tmp_path_factory.mktemp("writer"), writer=DRAFTS)
    with example.harness:
        yield example


def test_the_writer_revises_until_the_reviewer_passes_the_text(example):
    assert example.run("write", reviewer=[revise("Give the dates."), PASS]) == {"text": DRAFTS[1]}
    assert "Give the dates." in example.chats["writer"][1].turns[-1].text
    assert all("at most 150 words" in chats[0].system for chats in example.chats.values())


def test_a_text_that_never_passes_fails_the_run(example):
    with pytest.raises(RunFailed, match=r"review_failed.*Mention the fines"):
        example.run("write", reviewer=[revise("Mention the fines.")])
