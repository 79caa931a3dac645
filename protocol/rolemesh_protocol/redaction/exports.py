"""Redact an export. Only the places that hold users' and models' words change, so that it stays readable."""

from collections.abc import Collection, Iterable
from typing import Any, TypeVar

from rolemesh_protocol.errors import Conflict
from rolemesh_protocol.redaction.blanking import Blanker, FieldFinder
from rolemesh_protocol.runs.export import Export
from rolemesh_protocol.runs.records import RunHead

E = TypeVar("E", bound=Export)

_NOTICE = "the run was redacted: "
"""Starts a warning of every redacted run, which is how people and the orchestrator can tell."""

_TEXTS = {"message", "traceback", "warnings", "handover", "question", "note", "summary", "reason"}
_DATA = {"input", "output", "arguments", "answer", "evidence", "effects", "request", "result"}
_RECORDS = {"error", "handled", "settlement"}
_OWN_IN_EVENTS = {"type", "path", "task", "role", "worker", "model", "approval", "fork", "child", "input", "output"}
_OWN_IN_EVENTS |= {"code", "workflow", "revision", "forked_from", "kind", "scope", "steps"}


def is_redacted(head: RunHead) -> bool:
    return any(warning.startswith(_NOTICE) for warning in head.warnings)


def refuse_if_redacted(head: RunHead) -> None:
    if is_redacted(head):
        raise Conflict(f"run {head.id} was redacted, so no work can go on from its data. Submit it again")


def redact(export: E, fields: Collection[str], *related: Export) -> E:
    """The export itself if none of these fields is in it, or in those that are related."""
    blanker = blanker_for(fields, [export, *related])
    return blank(export, fields, blanker) if blanker else export


def blanker_for(fields: Collection[str], exports: Iterable[Export], data: Any = None) -> Blanker | None:
    """It blanks the values that these fields have in the exports or in the data. None if they have none."""
    if not fields:
        return None
    finder = FieldFinder(fields)
    for export in exports:
        _walk(export.model_dump(), finder)
    finder.data(data)
    return Blanker(fields, finder.secrets) if finder.found else None


def blank(export: E, fields: Collection[str], blanker: Blanker) -> E:
    whole = _walk(export.model_dump(), blanker)
    notice = _NOTICE + ", ".join(sorted(fields))
    for run in whole["runs"].values():
        run["head"]["warnings"] = [*(each for each in run["head"]["warnings"] if each != notice), notice]
    return export.model_validate(whole)


def _walk(whole: dict[str, Any], visit: FieldFinder) -> dict[str, Any]:
    summary = _record(whole["summary"], visit)
    if summary:
        summary["steps"] = {path: _record(step, visit) for path, step in summary["steps"].items()}
        summary["waiting_for"] = [_record(each, visit) for each in summary["waiting_for"]]
    return whole | {
        "summary": summary,
        "runs": {name: _run(run, visit) for name, run in whole["runs"].items()},
        "journals": {key: [_entry(each, visit) for each in entries] for key, entries in whole["journals"].items()},
    }


def _record(record: dict[str, Any], visit: FieldFinder, data: Collection[str] = _DATA) -> dict[str, Any]:
    """One of Rolemesh's own, whose keys are not users' fields."""
    changed = dict(record)
    for key, value in record.items():
        if key in _TEXTS or key == "handoff":
            changed[key] = visit.data(value, named=False)
        elif key in data:
            changed[key] = visit.data(value)
        elif key in _RECORDS and isinstance(value, dict):
            changed[key] = _record(value, visit)
    return changed


def _run(run: dict[str, Any], visit: FieldFinder) -> dict[str, Any]:
    head, nodes = run["head"], run["nodes"].values()
    records = {digest for node in nodes for digest in (*node.get("errors", ()), node.get("approval"))}
    records |= {node.get("notes") for node in nodes if node["kind"] != "kept"} | {head["inheritance"]}
    records -= {holder.get(name) for holder in (head, *nodes) for name in ("input", "output")}
    notices = [warning for warning in head["warnings"] if warning.startswith(_NOTICE)]
    head = _record(head | {"warnings": [each for each in head["warnings"] if each not in notices]}, visit, ())
    return {
        "head": head | {"warnings": [*head["warnings"], *notices]},
        "nodes": {path: _record(node, visit, ()) for path, node in run["nodes"].items()},
        "values": {
            digest: _record(value, visit) if digest in records and isinstance(value, dict) else visit.data(value)
            for digest, value in run["values"].items()
        },
        "history": [_texts(event, visit, _OWN_IN_EVENTS) for event in run["history"]],
        "approvals": [_record(approval, visit) for approval in run["approvals"]],
    }


def _entry(entry: dict[str, Any], visit: FieldFinder) -> dict[str, Any]:
    if entry["kind"] != "model":
        return _record(entry, visit)
    chat = {name: _texts(entry[name], visit, {"model"}) for name in ("request", "result")}
    return _record(entry, visit, ()) | chat


def _texts(value: Any, visit: FieldFinder, own: Collection[str]) -> Any:
    if not isinstance(value, dict):
        return visit.data(value, named=False)
    return {key: each if key in own else visit.data(each, named=False) for key, each in value.items()}
