import json
from pathlib import Path

from pydantic_core import to_json

from rolemesh_protocol.runs import history
from rolemesh_protocol.runs.records import RunStatus

RELEASED_STORE = Path(__file__).parents[2] / "upgrade" / "stored" / "store.tsv"


def test_every_event_that_the_release_stored_is_written_again_byte_for_byte():
    rows = [line.split("\t") for line in RELEASED_STORE.read_text("utf-8").splitlines()]
    stored = [text for row in rows if row[0] == "RPUSH" and ":history:" in row[1] for text in row[2:]]
    assert len(stored) > 100
    assert [to_json(history.parse(json.loads(text)).to_stored()).decode() for text in stored] == stored


def test_a_status_is_read_from_the_type():
    event = history.parse({"at": 1.5, "type": "run_failed", "code": "timeout", "message": "late"})
    assert event == history.RunEnded(RunStatus.FAILED, "timeout", "late", at=1.5)
    assert event.status is RunStatus.FAILED
    assert history.RunEnded(RunStatus.SUCCEEDED, at=2).to_stored() == {"at": 2, "type": "run_succeeded"}


def test_types_and_fields_of_a_later_release_are_passed_over():
    assert history.parse({"at": 1, "type": "novel", "path": "s"}) == history.HistoryEvent(at=1)
    assert history.parse({"at": 1, "type": "cache_hit", "path": "s", "age": 3}) == history.CacheHit("s", at=1)
