"""This module makes ended runs for the history database, without running anything."""

import random

from rolemesh_broker.database.runs import CopyToSave
from rolemesh_protocol import ids, jsonvalue
from rolemesh_protocol.runs.calls import JournalEntry
from rolemesh_protocol.runs.export import Export, RunExport
from rolemesh_protocol.runs.records import FORMAT, Parent, RunHead


def prose(size, seed):
    """Words of random letters, which compress worse than real text."""
    return "".join(random.Random(seed).choices("abcdefghijklmnopqrstuvwxyz     ", k=size))


def ended_run(run_id, run_input=None, output=None, *, at=1000.0, metadata=None, **fields):
    values = {"input": run_input, "output": output, "metadata": metadata}
    digests = {name: jsonvalue.digest(jsonvalue.dumps(value)) for name, value in values.items()}
    parent = Parent(run_id=ids.parent_of(run_id), path="child") if "~" in run_id else None
    fields = {"workflow": "answer", "status": "succeeded", "traceparent": ids.new_traceparent(), **digests, **fields}
    head = RunHead(format=FORMAT, id=run_id, submitted_at=at, started_at=at, ended_at=at + 1, parent=parent, **fields)
    stored = {digests[name]: value for name, value in values.items()}
    return RunExport(head=head, nodes={}, values=stored, history=[], approvals=[])


def copy_of(root, *children, results=(), version=1, mesh="test"):
    """The run with its children, and a journal of tool calls that have these results."""
    journal = [
        JournalEntry(number=number, key=str(number), kind="tool", name="fetch", attempt=1, at=0, result=result)
        for number, result in enumerate(results)
    ]
    runs = {run.head.id: run for run in (root, *children)}
    export = Export(
        format=FORMAT, mesh=mesh, run=root.head.id, summary={}, runs=runs, journals={"task": journal}, definition=None
    )
    return CopyToSave(export, version, root.head.ended_at, root.head.submitted_at)
