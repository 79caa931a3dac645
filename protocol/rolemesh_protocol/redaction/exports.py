"""This module redacts an export. It changes only what users and models wrote, so the export can still be read."""

from collections.abc import Collection, Iterable
from typing import Any, TypeVar

from rolemesh_protocol.errors import Conflict
from rolemesh_protocol.redaction.blanking import Blanker, FieldFinder
from rolemesh_protocol.runs.export import Export
from rolemesh_protocol.runs.records import REDACTION_WARNING, RunHead

E = TypeVar("E", bound=Export)

_TEXT_FIELDS = {"message", "traceback", "warnings", "handover", "question", "note", "summary", "name"}
_TEXT_FIELDS |= {"handoff", "findings", "output_schema"}
_DATA_FIELDS = {"input", "output", "arguments", "answer", "evidence", "effects", "request", "result"}
_DATA_FIELDS |= {"approved_arguments", "proposed", "dissent", "plan"}
_RECORD_FIELDS = {"error", "handled", "settlement", "reason"}
"""A field of one of Rolemesh's own records is redacted only if it is in one of these three sets."""

_KEPT_EVENT_FIELDS = {"type", "path", "task", "role", "worker", "model", "approval", "fork", "child", "input", "output"}
_KEPT_EVENT_FIELDS |= {"code", "workflow", "revision", "forked_from", "kind", "scope", "steps", "run"}
_KEPT_EVENT_FIELDS |= {"payload", "plan"}
"""These fields of history events hold names, ids and digests, which must stay as they are."""


def refuse_if_redacted(head: RunHead) -> None:
    if head.redacted:
        raise Conflict(f"run {head.id} was redacted, so no work can go on from its data. Submit it again")


def redact(export: E, fields: Collection[str], *related: Export) -> E:
    """Return a redacted copy, or the export itself if neither it nor a related export holds any of the fields."""
    blanker = blanker_for(fields, [export, *related])
    return blank(export, fields, blanker) if blanker else export


def blanker_for(fields: Collection[str], exports: Iterable[Export], data: Any = None) -> Blanker | None:
    """Return a blanker for the values that the fields have in the exports or the data, or None if they have none."""
    secrets = secrets_in(fields, exports, data)
    return None if secrets is None else Blanker(fields, secrets)


def secrets_in(fields: Collection[str], exports: Iterable[Export], data: Any = None) -> list[str] | None:
    """Return the values that the fields have in the exports or the data, or None if they have no such field."""
    if not fields:
        return None
    finder = FieldFinder(fields)
    for export in exports:
        _walk(export.model_dump(), finder)
    finder.data(data)
    return list(finder.secrets) if finder.found else None


def redaction_warning(fields: Collection[str]) -> str:
    return REDACTION_WARNING + ", ".join(sorted(fields))


def blank(export: E, fields: Collection[str], blanker: Blanker) -> E:
    whole = _walk(export.model_dump(), blanker)
    warning = redaction_warning(fields)
    for run in whole["runs"].values():
        run["head"]["warnings"] = [*(each for each in run["head"]["warnings"] if each != warning), warning]
        run["head"]["redacted"] = True
    return export.model_validate(whole)


def _walk(whole: dict[str, Any], visit: FieldFinder) -> dict[str, Any]:
    """Pass every part of an export that may hold users' data through `visit`, and return the result."""
    summary = _record(whole["summary"], visit)
    if summary:
        summary["steps"] = {path: _record(step, visit) for path, step in summary["steps"].items()}
        summary["waiting_for"] = [_record(each, visit) for each in summary["waiting_for"]]
    return whole | {
        "summary": summary,
        "runs": {name: _run(run, visit) for name, run in whole["runs"].items()},
        "journals": {
            key: [_journal_entry(each, visit) for each in entries] for key, entries in whole["journals"].items()
        },
    }


def _record(record: dict[str, Any], visit: FieldFinder, data: Collection[str] = _DATA_FIELDS) -> dict[str, Any]:
    """Visit a record that Rolemesh defines. Its own keys never count as the fields to redact."""
    changed = dict(record)
    for key, value in record.items():
        if key in _TEXT_FIELDS:
            changed[key] = visit.data(value, named=False)
        elif key in data:
            changed[key] = visit.data(value)
        elif key in _RECORD_FIELDS and isinstance(value, dict):
            changed[key] = _record(value, visit)
    return changed


def _run(run: dict[str, Any], visit: FieldFinder) -> dict[str, Any]:
    head = run["head"]
    nodes = run["nodes"].values()
    # Some of a run's values are Rolemesh's own records, unless the same value is also an input or an output.
    records = {digest for node in nodes for digest in (*node.get("errors", ()), node.get("approval"))}
    records |= {node.get("notes") for node in nodes if node["kind"] != "kept"} | {head["inheritance"]}
    records -= {holder.get(name) for holder in (head, *nodes) for name in ("input", "output")}
    kept = [warning for warning in head["warnings"] if warning.startswith(REDACTION_WARNING)]
    head = _record(head | {"warnings": [each for each in head["warnings"] if each not in kept]}, visit, ())
    head["signals"] = [_record(signal, visit) for signal in head["signals"]]
    return {
        "head": head | {"warnings": [*head["warnings"], *kept]},
        "nodes": {path: _record(node, visit, ()) for path, node in run["nodes"].items()},
        "values": {
            digest: _record(value, visit) if digest in records and isinstance(value, dict) else visit.data(value)
            for digest, value in run["values"].items()
        },
        "history": [_texts(event, visit, _KEPT_EVENT_FIELDS) for event in run["history"]],
        "approvals": [_record(approval, visit) for approval in run["approvals"]],
    }


def _journal_entry(entry: dict[str, Any], visit: FieldFinder) -> dict[str, Any]:
    """A handler chooses the name of a signal or a checkpoint, so that may hold its data. Other names are kept."""
    name = {} if entry["kind"] in ("signal", "checkpoint") else {"name": entry["name"]}
    if entry["kind"] != "model":
        return _record(entry, visit) | name
    chat = {key: _texts(entry[key], visit, {"model"}) for key in ("request", "result")}
    return _record(entry, visit, ()) | name | chat


def _texts(value: Any, visit: FieldFinder, own: Collection[str]) -> Any:
    """Visit only the texts in a value, and skip the top-level keys in `own`."""
    if not isinstance(value, dict):
        return visit.data(value, named=False)
    return {key: each if key in own else visit.data(each, named=False) for key, each in value.items()}
