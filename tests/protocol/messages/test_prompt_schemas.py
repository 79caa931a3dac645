"""Models read these JSON Schemas and journal keys include them, so a change stops recorded calls from replaying."""

import json

import pytest

import rolemesh
from rolemesh_protocol.jsonvalue import digest

RELEASED = {
    "Citation": "18447192940940468914a9f24396ea8f",
    "Handoff": "22f9efb000defc8c9babdbae52ab6353",
    "Argument": "cdcfefef60f137979eefcf6a9f386aa1",
    "Choice": "838e8a7fe94fd19d404d26242451fcbc",
    "Finding": "4d4e21da1eff22d26c599a5f9c6a5fed",
    "Judgement": "b09fbc19febb0244f29ec014a0de12f2",
    "Plan": "62af68a631a1e6a0988a5530541a342e",
    "PlanStep": "04b57c55df9573a77ae09c0d2b673e21",
    "Review": "fec0b2ed0509378f03a75b615d240165",
}


@pytest.mark.parametrize("name", RELEASED)
def test_a_schema_that_models_read_is_the_one_that_was_released(name):
    assert digest(json.dumps(getattr(rolemesh, name).model_json_schema()).encode()) == RELEASED[name]


def test_a_subclass_has_only_its_own_description():
    class Described(rolemesh.Review):
        """A review of a contract."""

    class Plain(rolemesh.Review):
        pass

    assert Described.model_json_schema()["description"] == "A review of a contract."
    assert "description" not in Plain.model_json_schema()
