"""Run with pytest. The harness brings its own temporary store."""

from collections.abc import Iterator
from pathlib import Path

import pytest

from rolemesh import RunFailed
from rolemesh.testing import Harness


@pytest.fixture(scope="module")
def mesh() -> Iterator[Harness]:
    with Harness(Path(__file__).with_name("mesh.yaml")) as harness:
        yield harness


def test_the_splitter_finds_sentences(mesh: Harness) -> None:
    assert mesh.call("splitter", {"text": "One. Two!"}).output == ["One.", "Two!"]


def test_the_digest_picks_the_sentence_with_the_most_shared_words(mesh: Harness) -> None:
    output = mesh.run("digest", {"text": "Owls hunt. Owls hunt mice. Mice hide."})
    assert output == {"key_sentence": "Owls hunt mice.", "sentences": 3}


def test_an_empty_text_fails(mesh: Harness) -> None:
    with pytest.raises(RunFailed, match="the text is empty"):
        mesh.run("digest", {"text": " "})
