"""Gather a run, its children and their journals into an Export."""

from typing import Any

from rolemesh.client.watcher import no_such_run
from rolemesh_broker.store.client.store import ClientStore
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.runs.export import Export, RunExport
from rolemesh_protocol.runs.records import FORMAT


async def export_run(desk: ClientStore, mesh: str, run_id: str) -> Export:
    """A fork's export holds the children that it shares with its original, for as long as those are kept."""
    runs: dict[str, RunExport] = {}
    pending = [run_id] if run_id.isprintable() else []
    while pending:
        if run := await desk.whole_run(pending.pop()):
            runs[run.head.id] = run
            pending += {node["child"] for node in run.nodes.values() if node.get("child")} - runs.keys()
    if run_id not in runs:
        raise no_such_run(run_id)
    keys = list({node["key"]: None for run in runs.values() for node in run.nodes.values() if node.get("key")})
    root = runs[run_id]
    definition = await desk.definition(root.head.definition) if root.head.definition else None
    return Export(
        format=FORMAT,
        mesh=mesh,
        run=run_id,
        summary=_summary(root, runs),
        runs=runs,
        journals={key: entries for key, entries in zip(keys, await desk.journals(keys), strict=True) if entries},
        definition=jsonvalue.loads(definition) if definition else None,
    )


def _summary(root: RunExport, runs: dict[str, RunExport]) -> dict[str, Any]:
    head = root.head
    steps = {path: node for path, node in root.nodes.items() if path and "/" not in path}
    approvals = (approval for run in runs.values() for approval in run.approvals)
    return {
        **head.model_dump(mode="json", include={"workflow", "status", "thread", "error", "warnings", "usage"}),
        "input": root.value(head.input),
        "output": root.value(head.output),
        "steps": {
            path: {"status": node.get("status"), "output": root.value(node.get("output")), "error": node.get("error")}
            for path, node in sorted(steps.items(), key=lambda step: step[1].get("order", 0))
        },
        "waiting_for": [{"id": each.id, "question": each.question} for each in approvals if each.status == "pending"],
    }
