"""Tests of the stored records of runs."""

import json

import pytest

from rolemesh_protocol.runs.records import RunHead

HEAD = {"format": 1, "id": "a", "workflow": "w", "input": "0", "traceparent": "t", "submitted_at": 1.0}


@pytest.mark.parametrize(
    ("stored", "redacted"),
    [
        ({}, False),
        ({"warnings": ["step a: the run was redacted: card"]}, False),
        ({"warnings": ["slow", "the run was redacted: card"]}, True),
        ({"redacted": True}, True),
    ],
)
def test_a_head_is_redacted_by_its_field_or_by_the_warning_that_the_last_release_stored(stored, redacted):
    head = RunHead.model_validate_json(json.dumps(HEAD | stored))
    assert head.redacted is redacted
    assert json.loads(head.encode()).get("redacted", False) is redacted
    assert list(head.warnings) == stored.get("warnings", [])
