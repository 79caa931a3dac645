"""The archivist's side of the store: read a submitted run with its children, and put something else in its place."""

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from rolemesh_broker.store.archive import files as shelf
from rolemesh_broker.store.archive.copies import ARCHIVE, RunCopy, read_copy
from rolemesh_broker.store.archive.reader import BoundedReader
from rolemesh_broker.store.archive.rewrite import RewriteCommand, batches, paced
from rolemesh_broker.store.connection import Connection
from rolemesh_broker.store.exports import ExportBuilder, decode_run
from rolemesh_broker.store.keys import HEAD
from rolemesh_broker.store.leader.store import LeadershipLost
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.errors import Conflict, NotFound
from rolemesh_protocol.inbox.events import ControlResponse
from rolemesh_protocol.runs.calls import JournalEntry
from rolemesh_protocol.runs.records import RoleContract, RunHead

_SEALED_CHILDREN = 500
"""Redis checks no more children than this for changes. Work starts again in a child only by way of the submitted run
or its forks, which are always checked. So the others can at most miss the late report of a model call."""


class StagedRewrite(NamedTuple):
    """A staged rewrite: the arguments of `swap` in lua/archive.lua."""

    run_id: str
    seal: bytes
    words: int
    address: str


@dataclass(frozen=True, slots=True)
class RunOverview:
    """What can be told of a submitted run without reading all of it."""

    head: RunHead
    address: str
    """Of its copy. Empty unless it is archived."""
    letters: int
    retention_start: float | None
    """When it ended, or its last dead letter was closed."""


@dataclass(frozen=True, slots=True)
class RunTree:
    copy: RunCopy
    overview: RunOverview
    forks: list[RunOverview]
    """Those that a redrive has made, which go on using its journals and children."""
    seal: bytes


class ArchiveStore:
    def __init__(self, connection: Connection, mesh: str, leader: str, epoch: int) -> None:
        self._connection, self._keys, self._read = connection, connection.keys, connection.read
        self._mesh, self._fence = mesh, (leader, epoch)
        self._last_deletion = f"{self._keys.chores}:last_deletion"

    def _call(self, *args: Any) -> bool:
        if (done := self._connection.call("archive/write", *self._fence, *args)) is None:
            raise LeadershipLost
        return bool(done)

    # What there is to do.

    def publish(self, redacted: Sequence[str]) -> None:
        key = self._keys.redact
        self._call("command", *(("SET", key, jsonvalue.dumps(redacted)) if redacted else ("DEL", key)))

    def collect(self, name: str, ended_by: float) -> None:
        self._call("collect", name, ended_by)

    def due(self, now: float, most: int) -> list[str]:
        return self._until(self._keys.due, now, most)

    def set_due(self, run_id: str, at: float) -> None:
        self._call("command", "ZADD", self._keys.due, at, run_id)

    def settle(self, run_id: str, seen_at: float) -> None:
        """It is no longer due, unless it has fallen due again since."""
        self._call("settle", run_id, seen_at)

    def next_admin_request(self) -> bytes | None:
        """It stays in the store until it is answered. Polled, as a full store refuses BLMOVE."""
        admin_request: bytes | None = self._read(("LINDEX", self._keys.chores, 0))[0]
        return admin_request

    def answer(self, admin_request: bytes, request_id: str, answer: ControlResponse) -> None:
        self._call("answer", admin_request, request_id, answer.model_dump_json())

    def deletion_marker(self, request_id: str) -> RewriteCommand:
        """For the request's rewrite. Requests are handled in order, so only the last one can lack its answer."""
        return "SET", self._last_deletion, request_id

    def has_deleted(self, request_id: str) -> bool:
        """Whether the request was carried out, and a takeover or an outage came before its answer."""
        return bool(self._read(("GET", self._last_deletion))[0] == request_id.encode())

    def wake_leader(self) -> None:
        self._call("wake")

    def orphaned_files(self, now: float, most: int) -> list[str]:
        return self._until(self._keys.orphaned_files, now, most)

    def mark_orphaned(self, address: str, since: float) -> None:
        self._call("command", "ZADD", self._keys.orphaned_files, since, address)

    def unmark_orphaned(self, address: str) -> None:
        self._call("command", "ZREM", self._keys.orphaned_files, address)

    def _until(self, index: str, now: float, most: int) -> list[str]:
        return [each.decode() for each in self._read(("ZRANGEBYSCORE", index, "-inf", now, "LIMIT", 0, most))[0]]

    # Reading.

    def overview(self, run_id: str) -> RunOverview | None:
        (head, address), letters, since = self._read(
            ("HMGET", self._keys.run + run_id, HEAD, ARCHIVE),
            ("SCARD", self._keys.dead_letters_of_run + run_id),
            ("ZSCORE", self._keys.expiry, run_id),
        )
        if not head or address == b"":  # It is gone, or is being deleted.
            return None
        return RunOverview(RunHead.model_validate_json(head), (address or b"").decode(), letters, since)

    def revisions(self) -> dict[str, str]:
        (contracts,) = self._read(("HGETALL", self._keys.contracts))
        return {role.decode(): RoleContract.model_validate_json(each).revision for role, each in contracts.items()}

    def read(self, run_id: str, reader: BoundedReader, *, ignore_unreadable_copy: bool = False) -> RunTree:
        """From Redis or from the archive. Raises Conflict unless all of it has ended."""
        children = reader.members(self._keys.family + run_id)
        marks = self._marks([run_id, *children[:_SEALED_CHILDREN]])  # First, so that any later change breaks the seal.
        if (overview := self.overview(run_id)) is None:
            raise NotFound(f"there is no run {run_id}")
        _require_ended(overview.head)
        copy = _from_archive(overview, reader, ignore_unreadable_copy) or self._read_from_redis(
            run_id, children, reader
        )
        for run in copy.runs.values():
            _require_ended(run.head)
        forked = [event["fork"] for event in copy.root.history if event["type"] == "run_forked"]
        marks += self._marks(forked)
        seal = {"archive": overview.address, "children": len(children), "letters": overview.letters, "runs": marks}
        return RunTree(copy, overview, list(filter(None, map(self.overview, forked))), jsonvalue.dumps(seal))

    def _marks(self, run_ids: Sequence[str]) -> list[tuple[str, str, int]]:
        heads = self._read(*(("HGET", self._keys.run + each, HEAD) for each in run_ids))
        lengths = self._read(*(("LLEN", self._keys.history + each) for each in run_ids))
        digests = (hashlib.sha1(head or b"", usedforsecurity=False).hexdigest() for head in heads)
        return list(zip(run_ids, digests, lengths, strict=True))

    def _read_from_redis(self, run_id: str, children: Sequence[str], reader: BoundedReader) -> RunCopy:
        """Unlike a client's export, the copy includes the children and journals of steps that later ran again."""
        keys = self._keys
        builder = ExportBuilder(self._mesh, run_id, children)
        while builder.pending:
            hashes = reader.hashes([keys.run + name for name in builder.pending])
            histories = reader.contents([keys.history + name for name in builder.pending])
            found = zip(hashes, histories, strict=True)
            builder.add(decode_run(fields, list(map(jsonvalue.loads, history))) for fields, history in found if fields)
        if run_id not in builder.runs:
            raise NotFound(f"there is no run {run_id}")
        (definition,) = self._read(("HGET", keys.definitions, builder.runs[run_id].head.definition or ""))
        (budget,) = reader.hashes([keys.budget + run_id])
        journal_keys = sorted({*builder.journal_keys(), *reader.members(keys.journals + run_id)})
        stored = zip(journal_keys, reader.hashes([keys.journal + key for key in journal_keys]), strict=True)
        export = builder.build({key: JournalEntry.decode_all(fields) for key, fields in stored if fields}, definition)
        return RunCopy(**dict(export), budget={name.decode(): amount.decode() for name, amount in budget.items()})

    # Writing. A rewrite is staged by any thread or process, and carried out between the leader's batches.

    def stage(self, tree: RunTree, commands: Iterable[RewriteCommand], address: str = "") -> StagedRewrite:
        """Store the commands for lua/rewrite.lua. `address` is that of the run's new copy."""
        run_id, staged = tree.copy.run, 0
        for batch in batches((len(command), *command) for command in commands):
            with paced() if staged else nullcontext():
                self._call("stage", run_id, staged, *batch)
            staged += len(batch)
        return StagedRewrite(run_id, tree.seal, staged, address)

    def apply(self, swap: StagedRewrite) -> bool:
        """Begin the rewrite, and finish it if it is small. False, having changed nothing, if the run has changed."""
        return self._call("swap", *swap)

    def is_rewriting(self) -> bool:
        return bool(self._read(("EXISTS", self._keys.rewriting))[0])

    def advance(self) -> bool:
        return self._call("advance")


def _from_archive(overview: RunOverview, reader: BoundedReader, ignore_unreadable_copy: bool) -> RunCopy | None:
    if not overview.address:
        return None
    try:
        reader.count(shelf.size(overview.address))
        return read_copy(overview.address)[0]
    except shelf.ArchiveError:
        if ignore_unreadable_copy:
            return None
        raise


def _require_ended(head: RunHead) -> None:
    if not head.status.ended:
        raise Conflict(f"run {head.id} is still {head.status}. Cancel it, or try again when it has ended")
