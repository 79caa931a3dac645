"""Recall and the relevance guard on all-MiniLM-L6-v2."""

import sys

import pytest

from rolemesh import RunFailed
from rolemesh.testing import Harness
from tests.support.external import TOOLS

MESH = """
name: real
models:
  mini: {provider: onnx, model: Xenova/all-MiniLM-L6-v2}
memories:
  facts: {embeddings: mini}
roles:
  keeper: {handler: "x:y", memory: {read: [facts], write: [facts]}}
  helper: {handler: "x:y", guards: {output: [{check: relevance, embeddings: mini}]}}
"""
FACTS = ["She is allergic to peanuts.", "Her laptop runs Linux.", "Parcels should go to her office in Oslo."]


async def keeper(question, ctx):
    for fact in FACTS:
        await ctx.memory.remember("facts", fact)
    return [item.text for item in await ctx.memory.recall("facts", question, limit=1)]


@pytest.mark.external("the onnx extra, and a model from Hugging Face")
def test_it_finds_by_meaning_and_stops_an_answer_off_the_subject(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(TOOLS / "embeddings")])
    (tmp_path / "mesh.yaml").write_text(MESH)
    handlers = {"keeper": keeper, "helper": lambda task: "Your money will be back on your card within five days."}
    with Harness(tmp_path / "mesh.yaml", handlers=handlers, live=True) as mesh:
        questions = ["Any food to avoid?", "Which operating system?", "Where do we deliver the package?"]
        assert [mesh.call("keeper", each, thread="t").output for each in questions] == [[fact] for fact in FACTS]
        assert mesh.call("helper", "When do I get my refund?").output
        with pytest.raises(RunFailed, match="guard relevance blocked"):
            mesh.call("helper", "How tall do giraffes grow?")
