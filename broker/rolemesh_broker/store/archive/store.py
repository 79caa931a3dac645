"""The leader uses this module to find the ended runs that are due, and to move, restore, redact or delete them."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from itertools import chain
from typing import Any, NamedTuple, Self

from rolemesh_broker.store.archive.copies import RunCopy, short_form
from rolemesh_broker.store.archive.rewrite import RewriteCommand, batches, paced
from rolemesh_broker.store.archive.trees import RunTree
from rolemesh_broker.store.connection import Connection
from rolemesh_broker.store.history import identity
from rolemesh_broker.store.history.markers import Marker
from rolemesh_broker.store.leader.store import LeadershipLost
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.bounds import MIB
from rolemesh_protocol.inbox.events import ControlResponse
from rolemesh_protocol.runs.records import RoleContract

_RECOVERED = "all runs"
"""The position of a search for lost runs that has ended. No run has this id."""


class StagedRewrite(NamedTuple):
    """A StagedRewrite refers to a rewrite that is stored in Redis, and has not begun."""

    run_id: str
    expected: bytes
    length: int
    """The number of words that were staged."""


class Move(NamedTuple):
    """A Move replaces a run in Redis by its marker. The run's copy must already be safe."""

    run_id: str
    expected: bytes
    marker: str
    retention_start: float | str
    """This is empty while the run has an open dead letter."""
    letters: bytes
    """The JSON of each open dead letter's short form, by id."""
    inherited: bytes
    """For a fork, the JSON of the journals that it has taken over, each with the run that gets it back."""

    @classmethod
    def of(cls, tree: RunTree, size: int, inherited: Mapping[str, str]) -> Self:
        overview = tree.overview
        marker = Marker(overview.status, overview.version, size // MIB)
        letters = {each.id: jsonvalue.dumps(short_form(each).model_dump()).decode() for each in tree.copy.letters}
        since = "" if overview.letters else overview.retention_start or 0
        return cls(
            overview.id, tree.expected, marker.encode(), since, jsonvalue.dumps(letters), jsonvalue.dumps(inherited)
        )


class PendingWork(NamedTuple):
    """PendingWork says what there is to do apart from the runs that are due."""

    orphaned_files: list[str]
    orphaned_copies: dict[str, int]
    """For each run, the latest version of its copy to delete from the database."""
    oldest_moved: float | None
    """No moved run's retention starts before this time."""
    rescan_until: float | None
    """The runs that moved before this time have to be searched for new fields to redact."""
    rescan_after: tuple[float, str] | None
    """The retention start and id of the last run that this scan has reached."""
    audit_entries: int
    has_usage: bool
    recovery_after: str | None
    """The id after which the database has yet to be searched for runs that Redis has lost, or None if that is done."""


class ArchiveStore:
    """An ArchiveStore does the archiver's writes in Redis. They are fenced by the leader's epoch."""

    def __init__(self, connection: Connection, leader: str, epoch: int) -> None:
        self._connection = connection
        self._keys = connection.keys
        self._read = connection.read
        self._fence = (leader, epoch)

    def _call(self, *args: Any) -> int:
        if (done := self._connection.call("archive/write", *self._fence, *args)) is None:
            raise LeadershipLost
        return int(done)

    # Pending work.

    def set_redacted_fields(self, fields: Sequence[str]) -> None:
        """Store the fields that the leader's mesh.yaml redacts, for clients to read."""
        self._call("publish", jsonvalue.dumps(fields) if fields else "")

    def collect(self, ended_by: Mapping[str, float]) -> None:
        """For each named scan, mark as due the runs that ended by its time, starting where it last stopped."""
        self._call("collect", *chain(*ended_by.items()))

    def restart_scans(self, *names: str) -> None:
        self._call("command", "HDEL", self._keys.scan_positions, *names)

    def due(self, now: float, most: int) -> list[str]:
        (found,) = self._read(("ZRANGEBYSCORE", self._keys.due, "-inf", now, "LIMIT", 0, most))
        return [each.decode() for each in found]

    def set_due(self, times: Mapping[str, float]) -> None:
        if times:
            self._call("command", "ZADD", self._keys.due, *chain(*((at, run_id) for run_id, at in times.items())))

    def reschedule(self, seen_at: float, again_at: Mapping[str, float | None]) -> None:
        """Postpone due runs, or drop those given as None. A run that became due again after `seen_at` stays due."""
        if again_at:
            self._call("settle", seen_at, *chain(*((run_id, at or "") for run_id, at in again_at.items())))

    def memory_share(self) -> float:
        """Return the share of its `maxmemory` that Redis uses, or 0 if it has no cap."""
        (info,) = self._read(("INFO", "memory"))
        return float(info["used_memory"] / info["maxmemory"]) if info.get("maxmemory") else 0

    def pending_work(self, now: float, most: int) -> PendingWork:
        keys = self._keys
        files, copies, (oldest, recovery), (until, after), audit_entries, usage_batches = self._read(
            ("ZRANGEBYSCORE", keys.orphaned_files, "-inf", now, "LIMIT", 0, most),
            ("ZRANGE", keys.orphaned_copies, 0, most - 1, "WITHSCORES"),
            ("HMGET", keys.moved_totals, "oldest", "recovery"),
            ("HMGET", keys.scan_positions, "moved until", "moved after"),
            ("ZCARD", keys.audit_order),
            ("HLEN", keys.usage_batches),
        )
        return PendingWork(
            [address.decode() for address in files],
            {run_id.decode(): int(float(score)) for run_id, score in zip(copies[::2], copies[1::2], strict=True)},
            float(oldest) if oldest else None,
            float(until) if until else None,
            tuple(jsonvalue.loads(after)) if after else None,
            audit_entries,
            usage_batches > 0,
            None if recovery == _RECOVERED.encode() else (recovery or b"").decode(),
        )

    def set_oldest_moved(self, retention_start: float | None) -> None:
        if retention_start:
            self._call("command", "HSET", self._keys.moved_totals, "oldest", retention_start)
        else:
            self._call("command", "HDEL", self._keys.moved_totals, "oldest")

    def set_rescan_position(self, after: tuple[float, str] | None) -> None:
        """None ends the scan."""
        if after:
            self._call("command", "HSET", self._keys.scan_positions, "moved after", jsonvalue.dumps(after))
        else:
            self.restart_scans("moved until", "moved after")

    def set_recovery_position(self, after: str | None) -> None:
        """None ends the search."""
        self._call("command", "HSET", self._keys.moved_totals, "recovery", after or _RECOVERED)

    # Admin requests.

    def next_admin_request(self) -> bytes | None:
        """Return the oldest request, which stays until it is answered. This polls, as a full Redis refuses BLMOVE."""
        admin_request: bytes | None = self._read(("LINDEX", self._keys.admin_requests, 0))[0]
        return admin_request

    def answer(self, admin_request: bytes, request_id: str, answer: ControlResponse) -> None:
        self._call("respond", admin_request, request_id, answer.model_dump_json())

    def deletion_record(self, request_id: str) -> RewriteCommand:
        """Return a command that records the deletion. Requests run in order, so only the last can lack its answer."""
        return "SET", self._keys.last_deletion, request_id

    def has_deleted(self, request_id: str) -> bool:
        """Return whether the deletion was already done, and only its answer was lost in a takeover or an outage."""
        return bool(self._read(("GET", self._keys.last_deletion))[0] == request_id.encode())

    def wake_leader(self) -> None:
        self._call("wake")

    def code_versions(self) -> dict[str, str]:
        (contracts,) = self._read(("HGETALL", self._keys.contracts))
        return {role.decode(): RoleContract.model_validate_json(each).revision for role, each in contracts.items()}

    # Copies outside Redis.

    def expected_database(self) -> str | None:
        return identity.expected_identity(self._read(*identity.identity_commands(self._keys)))

    def record_database(self, database_id: str) -> None:
        self._call("command", "HSET", self._keys.moved_totals, identity.FIELD, database_id)

    def mark_copied(self, run_ids: Sequence[str]) -> None:
        """Call this before the copies are written, so that deleting a run also deletes a copy that was not used."""
        self._call("command", "SADD", self._keys.copied, *run_ids)

    def orphaned_copies(self, run_ids: Sequence[str]) -> dict[str, int]:
        """Return, for those of the runs that were deleted or redacted, the latest version of the copy to delete."""
        (versions,) = self._read(("ZMSCORE", self._keys.orphaned_copies, *run_ids))
        return {run_id: int(float(version)) for run_id, version in zip(run_ids, versions, strict=True) if version}

    def forget_orphaned_copies(self, run_ids: Iterable[str]) -> None:
        self._call("command", "ZREM", self._keys.orphaned_copies, *run_ids)

    def file_of(self, run_id: str) -> str:
        """Return the address of the file in which format 1 archived the run, or an empty string."""
        return str((self._read(("HGET", self._keys.run + run_id, "archive"))[0] or b"").decode())

    def postpone_orphaned_file(self, address: str, until: float) -> None:
        self._call("command", "ZADD", self._keys.orphaned_files, until, address)

    def forget_orphaned_file(self, address: str) -> None:
        self._call("command", "ZREM", self._keys.orphaned_files, address)

    def recover(self, copy: RunCopy, marker: Marker, retention_start: float | None) -> None:
        """Give the run a marker, unless Redis knows of it."""
        digest = copy.root.head.definition if copy.definition else None
        rest = (retention_start or "", copy.fingerprint or "", digest or "", jsonvalue.dumps(copy.definition))
        self._call("recover", copy.run, marker.encode(), *rest)

    def remove_markers(self, run_ids: Iterable[str]) -> None:
        self._call("expire", *run_ids)

    # Changing runs. Any thread or process may stage a rewrite. The leader makes every change between its batches.

    def move(self, moves: Sequence[Move]) -> int:
        """Make the first few moves, and return how many that was. A run that has changed is skipped, and stays due."""
        return self._call("move", *next(batches(moves)))

    def stage(self, run_id: str, expected: bytes, commands: Iterable[RewriteCommand]) -> StagedRewrite:
        """Store the commands for lua/lib/rewrite.lua."""
        staged = 0
        for batch in batches((len(command), *command) for command in commands):
            with paced() if staged else nullcontext():
                self._call("stage", run_id, staged, *batch)
            staged += len(batch)
        return StagedRewrite(run_id, expected, staged)

    def apply(self, rewrite: StagedRewrite) -> bool:
        """Begin the rewrite, and finish it if it is small. If the run has changed, do nothing and return False."""
        return bool(self._call("begin", *rewrite))

    def is_rewriting(self) -> bool:
        return bool(self._read(("EXISTS", self._keys.rewriting))[0])

    def advance(self) -> None:
        self._call("advance")
