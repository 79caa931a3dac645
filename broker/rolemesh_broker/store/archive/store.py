"""The leader uses this module to read a submitted run with its children, and to archive, redact or delete it."""

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from rolemesh_broker.store.archive import files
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
from rolemesh_protocol.runs.history import RunForked, parse
from rolemesh_protocol.runs.records import RoleContract, RunHead

_MAX_CHECKED_CHILDREN = 500
"""A rewrite checks at most this many children for changes. A child restarts only through the submitted run or a fork,
and those are always checked. So the only change that can be missed is the late report of a model call."""


class StagedRewrite(NamedTuple):
    """A StagedRewrite refers to a rewrite that is stored in Redis, and has not begun."""

    run_id: str
    expected: bytes
    length: int
    """The number of words that were staged."""
    address: str
    """The address of the run's new copy, or empty if it gets none."""


@dataclass(frozen=True, slots=True)
class RunOverview:
    """A RunOverview holds what is known about a submitted run without reading all of it."""

    head: RunHead
    address: str
    """The address of the run's copy, or empty if the run is not archived."""
    letters: int
    retention_start: float | None
    """The time at which the run ended, or its last dead letter was closed."""


@dataclass(frozen=True, slots=True)
class RunTree:
    """A RunTree is a submitted run with its children, as they were read for a rewrite."""

    copy: RunCopy
    overview: RunOverview
    forks: list[RunOverview]
    """The forks that redrives have made. They keep using this run's journals and children."""
    expected: bytes
    """A digest of the state that was read. A rewrite begins only if Redis still has that state."""


class ArchiveStore:
    """An ArchiveStore does the archive's reads and writes in Redis. Its writes are fenced by the leader's epoch."""

    def __init__(self, connection: Connection, mesh: str, leader: str, epoch: int) -> None:
        self._connection = connection
        self._keys = connection.keys
        self._read = connection.read
        self._mesh = mesh
        self._fence = (leader, epoch)

    def _call(self, *args: Any) -> bool:
        if (done := self._connection.call("archive/write", *self._fence, *args)) is None:
            raise LeadershipLost
        return bool(done)

    # Pending work.

    def publish(self, redacted: Sequence[str]) -> None:
        """Store the fields that the leader's mesh.yaml redacts, for clients to read."""
        key = self._keys.redact
        self._call("command", *(("SET", key, jsonvalue.dumps(redacted)) if redacted else ("DEL", key)))

    def collect(self, name: str, ended_by: float) -> None:
        """Mark as due the runs that ended by this time, starting where the scan with this name stopped."""
        self._call("collect", name, ended_by)

    def due(self, now: float, most: int) -> list[str]:
        return self._members_until(self._keys.due, now, most)

    def set_due(self, run_id: str, at: float) -> None:
        self._call("command", "ZADD", self._keys.due, at, run_id)

    def settle(self, run_id: str, seen_at: float) -> None:
        """Remove the run from the due runs, unless it became due again after `seen_at`."""
        self._call("clear_due", run_id, seen_at)

    def next_admin_request(self) -> bytes | None:
        """Return the oldest request, which stays until it is answered. This polls, as a full Redis refuses BLMOVE."""
        admin_request: bytes | None = self._read(("LINDEX", self._keys.admin_requests, 0))[0]
        return admin_request

    def answer(self, admin_request: bytes, request_id: str, answer: ControlResponse) -> None:
        self._call("respond", admin_request, request_id, answer.model_dump_json())

    def deletion_marker(self, request_id: str) -> RewriteCommand:
        """Return a command that records the deletion. Requests run in order, so only the last can lack its answer."""
        return "SET", self._keys.last_deletion, request_id

    def has_deleted(self, request_id: str) -> bool:
        """Return whether the deletion was already done, and only its answer was lost in a takeover or an outage."""
        return bool(self._read(("GET", self._keys.last_deletion))[0] == request_id.encode())

    def wake_leader(self) -> None:
        self._call("wake")

    def orphaned_files(self, now: float, most: int) -> list[str]:
        return self._members_until(self._keys.orphaned_files, now, most)

    def mark_orphaned(self, address: str, since: float) -> None:
        self._call("command", "ZADD", self._keys.orphaned_files, since, address)

    def unmark_orphaned(self, address: str) -> None:
        self._call("command", "ZREM", self._keys.orphaned_files, address)

    def _members_until(self, index: str, now: float, most: int) -> list[str]:
        return [each.decode() for each in self._read(("ZRANGEBYSCORE", index, "-inf", now, "LIMIT", 0, most))[0]]

    # Reading.

    def overview(self, run_id: str) -> RunOverview | None:
        (head, address), letters, since = self._read(
            ("HMGET", self._keys.run + run_id, HEAD, ARCHIVE),
            ("SCARD", self._keys.dead_letters_of_run + run_id),
            ("ZSCORE", self._keys.expiry, run_id),
        )
        if not head or address == b"":  # The run is gone, or is being deleted.
            return None
        return RunOverview(RunHead.model_validate_json(head), (address or b"").decode(), letters, since)

    def code_versions(self) -> dict[str, str]:
        (contracts,) = self._read(("HGETALL", self._keys.contracts))
        return {role.decode(): RoleContract.model_validate_json(each).revision for role, each in contracts.items()}

    def read(self, run_id: str, reader: BoundedReader, *, ignore_unreadable_copy: bool = False) -> RunTree:
        """Read a run from Redis or the archive. Raise Conflict unless the run and all of its children have ended."""
        children = reader.members(self._keys.children + run_id)
        # The versions are read first, so that any later change is noticed.
        versions = self._versions([run_id, *children[:_MAX_CHECKED_CHILDREN]])
        if (overview := self.overview(run_id)) is None:
            raise NotFound(f"there is no run {run_id}")
        _require_ended(overview.head)
        copy = _from_archive(overview, reader, ignore_unreadable_copy)
        copy = copy or self._read_from_redis(run_id, children, reader)
        for run in copy.runs.values():
            _require_ended(run.head)
        forked = [event.fork for event in map(parse, copy.root.history) if isinstance(event, RunForked)]
        versions += self._versions(forked)
        state = {"archive": overview.address, "children": len(children), "letters": overview.letters, "runs": versions}
        return RunTree(copy, overview, list(filter(None, map(self.overview, forked))), jsonvalue.dumps(state))

    def _versions(self, run_ids: Sequence[str]) -> list[tuple[str, str, int]]:
        """Return each run's id, the digest of its head and the length of its history."""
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

    # Writing. Any thread or process may stage a rewrite. The leader applies it between its batches.

    def stage(self, tree: RunTree, commands: Iterable[RewriteCommand], address: str = "") -> StagedRewrite:
        """Store the commands for lua/lib/rewrite.lua. `address` is that of the run's new copy."""
        run_id = tree.copy.run
        staged = 0
        for batch in batches((len(command), *command) for command in commands):
            with paced() if staged else nullcontext():
                self._call("stage", run_id, staged, *batch)
            staged += len(batch)
        return StagedRewrite(run_id, tree.expected, staged, address)

    def apply(self, rewrite: StagedRewrite) -> bool:
        """Begin the rewrite, and finish it if it is small. If the run has changed, do nothing and return False."""
        return self._call("begin", *rewrite)

    def is_rewriting(self) -> bool:
        return bool(self._read(("EXISTS", self._keys.rewriting))[0])

    def advance(self) -> bool:
        return self._call("advance")


def _from_archive(overview: RunOverview, reader: BoundedReader, ignore_unreadable_copy: bool) -> RunCopy | None:
    if not overview.address:
        return None
    try:
        reader.count(files.size(overview.address))
        return read_copy(overview.address)[0]
    except files.ArchiveError:
        if ignore_unreadable_copy:
            return None
        raise


def _require_ended(head: RunHead) -> None:
    if not head.status.ended:
        raise Conflict(f"run {head.id} is still {head.status}. Cancel it, or try again when it has ended")
