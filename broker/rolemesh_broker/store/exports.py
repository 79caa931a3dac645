"""This module assembles a run, its child runs and their journals into an Export.

It does no I/O, so the asynchronous client and the blocking archive share it.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from rolemesh_broker.store.keys import APPROVAL
from rolemesh_broker.store.runs import StoredRun
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.runs.calls import JournalEntry
from rolemesh_protocol.runs.export import Export, RunExport
from rolemesh_protocol.runs.records import FORMAT


def decode_run(fields: dict[bytes, bytes], history: list[dict[str, Any]]) -> RunExport:
    """Decode the fields of a run's Redis hash."""
    stored = StoredRun.of(fields)
    return RunExport(
        head=stored.head,
        nodes={path: jsonvalue.loads(state) for path, state in stored.nodes.items()},
        values={digest: jsonvalue.loads(value) for digest, value in stored.values.items()},
        history=history,
        approvals=[jsonvalue.loads(data) for name, data in fields.items() if name.startswith(APPROVAL.encode())],
    )


class ExportBuilder:
    """An ExportBuilder tells its caller which runs and journals to read, and builds the Export from them."""

    def __init__(self, mesh: str, run_id: str, children: Iterable[str] = ()) -> None:
        self._mesh = mesh
        self._run_id = run_id
        self.runs: dict[str, RunExport] = {}
        self.pending = [run_id, *children]
        """The ids of the runs to read next."""

    def add(self, runs: Iterable[RunExport | None]) -> None:
        """Take the pending runs, and make their children pending. None stands for a run that no longer exists."""
        found = {run.head.id: run for run in runs if run}
        self.runs |= found
        self.pending = sorted(set(_node_values(found, "child")) - self.runs.keys())

    def journal_keys(self) -> list[str]:
        return _node_values(self.runs, "key")

    def build(self, journals: dict[str, list[JournalEntry]], definition: bytes | None) -> Export:
        return Export(
            format=FORMAT,
            mesh=self._mesh,
            run=self._run_id,
            summary={},
            runs=self.runs,
            journals=journals,
            definition=jsonvalue.loads(definition) if definition else None,
        )


def _node_values(runs: Mapping[str, RunExport], field: str) -> list[str]:
    """Return the distinct values of one field in all nodes of the runs."""
    return list(dict.fromkeys(node[field] for run in runs.values() for node in run.nodes.values() if node.get(field)))
