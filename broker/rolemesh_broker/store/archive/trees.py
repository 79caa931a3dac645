"""This module reads submitted runs with their children, several at a time, in order to move or rewrite them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from rolemesh_broker.database import archive
from rolemesh_broker.database.operation import DatabaseUnavailable
from rolemesh_broker.store.archive.copies import RunCopy, decode_copy, redriven_from
from rolemesh_broker.store.archive.reader import BoundedReader
from rolemesh_broker.store.connection import Connection
from rolemesh_broker.store.exports import ExportBuilder, decode_run
from rolemesh_broker.store.history.markers import Marker
from rolemesh_broker.store.keys import HEAD
from rolemesh_protocol import ids, jsonvalue
from rolemesh_protocol.errors import Conflict, NotFound
from rolemesh_protocol.runs.calls import JournalEntry
from rolemesh_protocol.runs.history import RunForked, parse
from rolemesh_protocol.runs.records import DeadLetter, RunHead, RunStatus

_LETTERS_PER_READ = 100


@dataclass(frozen=True, slots=True)
class RunOverview:
    """A RunOverview holds what Redis knows about a submitted run, without reading all of it."""

    id: str
    status: RunStatus
    marker: Marker | None
    address: str
    """The address of the run's file, if format 1 archived it."""
    fingerprint: str | None
    state: str
    """A digest that changes whenever the run does."""
    version: int
    """The time of reading, in microseconds."""
    letters: int
    retention_start: float | None
    """The time at which the run ended, or its last dead letter was closed. Most moved runs have none."""
    listed_at: float
    is_held: bool

    @property
    def in_redis(self) -> bool:
        return not (self.marker or self.address)

    @classmethod
    def of(cls, run_id: str, fields: list[Any]) -> Self | None:
        """Return None for a run that is gone, or is being deleted."""
        head, address, fingerprint, stored_marker, state, version, letters, since, listed_at, is_held = fields
        marker = Marker.decode(stored_marker) if stored_marker else None
        if not (head or marker) or address == b"":
            return None
        return cls(
            id=run_id,
            status=marker.status if marker else RunHead.model_validate_json(head).status,
            marker=marker,
            address=(address or b"").decode(),
            fingerprint=fingerprint and fingerprint.decode(),
            state=state.decode(),
            version=version,
            letters=letters,
            retention_start=float(since) if since else None,
            listed_at=float(listed_at or 0),
            is_held=bool(is_held),
        )


@dataclass(frozen=True, slots=True)
class RunTree:
    """A RunTree is a submitted run with its children, as they were read."""

    copy: RunCopy
    overview: RunOverview
    forks: list[RunOverview]
    """The forks that redrives have made. They keep using this run's journals and children."""

    @property
    def expected(self) -> bytes:
        return expected_state(self.overview, *self.forks)


def expected_state(*overviews: RunOverview) -> bytes:
    """Encode the state that was read. A move or a rewrite begins only if Redis still has that state."""
    return jsonvalue.dumps({overview.id: overview.state for overview in overviews})


class TreeReader:
    """A TreeReader reads runs from Redis, from the history database or from the files of format 1."""

    def __init__(
        self, connection: Connection, mesh: str, reader: BoundedReader, read_moved: Callable[[str], bytes | None]
    ) -> None:
        self._connection = connection
        self._keys = connection.keys
        self._mesh = mesh
        self._reader = reader
        self._read_moved = read_moved

    @property
    def size(self) -> int:
        """The bytes that have been read so far."""
        return self._reader.size

    def overviews(self, run_ids: Sequence[str]) -> list[RunOverview]:
        """Leave out the runs that do not exist."""
        found: list[list[Any]] = []
        while remaining := run_ids[len(found) :]:
            found += self._connection.call("archive/read_overviews", *remaining)
        return list(filter(None, map(RunOverview.of, run_ids, found)))

    def overview(self, run_id: str) -> RunOverview:
        """Raise an error unless the run exists and has ended."""
        if not (found := self.overviews([run_id])):
            raise NotFound(f"there is no run {run_id}")
        _require_ended(run_id, found[0].status)
        return found[0]

    def leased_runs(self) -> set[str]:
        """Return the submitted runs that a worker may still write a journal of, as it can after a cancellation."""
        keys = self._keys
        workers = self._connection.read(("ZRANGE", keys.workers, 0, -1))[0]
        leases = self._connection.read(*(("SMEMBERS", keys.leases + worker.decode()) for worker in workers))
        return {ids.root_of(ids.run_of(ids.task_of(offer.decode()))) for offers in leases for offer in offers}

    def tree(self, overview: RunOverview) -> RunTree:
        """Raise Conflict unless all of the run's children have ended."""
        if not (trees := self.trees([overview])):
            raise NotFound(f"there is no run {overview.id}")
        for name, run in trees[0].copy.runs.items():
            _require_ended(name, run.head.status)
        return trees[0]

    def trees(self, overviews: Sequence[RunOverview]) -> list[RunTree]:
        """Leave out the runs that have gone since their overviews were read."""
        copies = self._from_redis([each.id for each in overviews if each.in_redis])
        trees = []
        for overview in overviews:
            if copy := copies.get(overview.id) if overview.in_redis else self._from_elsewhere(overview):
                copy.fingerprint = overview.fingerprint or copy.fingerprint
                copy.retention_start = overview.retention_start or copy.retention_start
                copy.listed_at = overview.listed_at or copy.listed_at
                events = (parse(event) for event in copy.root.history if "fork" in event)
                forks = self.overviews([event.fork for event in events if isinstance(event, RunForked)])
                trees.append(RunTree(copy, overview, forks))
        return trees

    def inherited_journals(self, head: RunHead) -> dict[str, str]:
        """Return the journals that a fork has taken over from the runs that it continues, each with its original."""
        keys = self._keys
        original = earlier = redriven_from(head)
        if original is None:
            return {}
        written: set[str] = set()
        while earlier and (stored := self._reader.read("HGET", keys.run + earlier, HEAD)):
            written.update(self._reader.members(keys.journals + earlier))
            earlier = redriven_from(RunHead.model_validate_json(stored))
        return dict.fromkeys(written.intersection(self._reader.members(keys.journals + head.id)), original)

    def _from_elsewhere(self, overview: RunOverview) -> RunCopy:
        if overview.marker:
            return decode_copy(overview.id, self._read_moved(overview.id))
        try:
            self._reader.count(archive.size(overview.address))
            copy = decode_copy(overview.id, archive.read(overview.address))
        except archive.ArchiveError:
            # A failover or a restore of Redis can undo a move after the run's old file was deleted.
            with suppress(DatabaseUnavailable):
                return decode_copy(overview.id, self._read_moved(overview.id))
            raise
        copy.remembered = self._reader.members(self._keys.remembered + overview.id)
        return copy

    def _from_redis(self, run_ids: Sequence[str]) -> dict[str, RunCopy]:
        """Unlike a client's export, a copy includes the children and journals of steps that later ran again."""
        keys = self._keys
        children, journal_keys, remembered, letter_ids = (
            self._sets(prefix, run_ids)
            for prefix in (keys.children, keys.journals, keys.remembered, keys.dead_letters_of_run)
        )
        builders = {run_id: ExportBuilder(self._mesh, run_id, children[run_id]) for run_id in run_ids}
        self._read_runs(list(builders.values()))
        builders = {run_id: builder for run_id, builder in builders.items() if run_id in builder.runs}
        wanted = {run_id: sorted({*each.journal_keys(), *journal_keys[run_id]}) for run_id, each in builders.items()}
        journals = self._reader.hashes([keys.journal + key for each in wanted.values() for key in each])
        budgets = self._reader.hashes([keys.budget + run_id for run_id in builders])
        definitions: dict[str | None, bytes | None] = {None: None}
        copies = {}
        for run_id, builder in builders.items():
            if (digest := builder.runs[run_id].head.definition) not in definitions:
                definitions[digest] = self._connection.read(("HGET", keys.definitions, digest))[0]
            entries = {key: JournalEntry.decode_all(fields) for key in wanted[run_id] if (fields := next(journals))}
            export = builder.build(entries, definitions[digest])
            copies[run_id] = RunCopy.model_construct(
                **dict(export),
                budget={name.decode(): amount.decode() for name, amount in next(budgets).items()},
                remembered=remembered[run_id],
                letters=self._letters(letter_ids[run_id]),
            )
        return copies

    def _sets(self, prefix: str, run_ids: Sequence[str]) -> dict[str, list[str]]:
        return dict(zip(run_ids, self._reader.sets([prefix + run_id for run_id in run_ids]), strict=True))

    def _read_runs(self, builders: Sequence[ExportBuilder]) -> None:
        while names := [name for builder in builders for name in builder.pending]:
            hashes = self._reader.hashes([self._keys.run + name for name in names])
            histories = self._reader.contents([self._keys.history + name for name in names])
            for builder in (each for each in builders if each.pending):
                found = [(next(hashes), next(histories)) for _ in builder.pending]
                builder.add(
                    decode_run(fields, list(map(jsonvalue.loads, events))) for fields, events in found if fields
                )

    def _letters(self, letter_ids: Sequence[str]) -> list[DeadLetter]:
        pages = (letter_ids[at : at + _LETTERS_PER_READ] for at in range(0, len(letter_ids), _LETTERS_PER_READ))
        stored = (each for page in pages for each in self._reader.read("HMGET", self._keys.dead_letters, *page))
        return [DeadLetter.model_validate(jsonvalue.loads(letter)) for letter in stored if letter]


def _require_ended(run_id: str, status: RunStatus) -> None:
    if not status.ended:
        raise Conflict(f"run {run_id} is still {status}. Cancel it, or try again when it has ended")
