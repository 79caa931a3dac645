"""This module saves, reads and deletes ended runs. Its functions block.

Saving and deleting hold one lock for each mesh, so a body is never deleted just as another run starts to use it.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
import zstandard

from rolemesh_broker.database import archive, orphans, packing, search_text
from rolemesh_broker.database.connection import Database
from rolemesh_broker.database.files import record_uses
from rolemesh_broker.database.operation import DatabaseUnavailable
from rolemesh_broker.database.orphans import batches
from rolemesh_broker.database.packing import PackedRun, SearchEntry
from rolemesh_broker.database.tables import bodies, body_uses, run_bodies, run_copies, runs
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.runs.export import Export
from rolemesh_protocol.runs.records import RunHead

LOCK = "runs"

_Row = dict[str, Any]


@dataclass(frozen=True, slots=True)
class CopyToSave:
    """A submitted run with its children, as it is saved."""

    copy: Export
    version: int
    """A copy replaces only one with a lower version, so a former leader cannot undo a later change."""
    retention_start: float | None
    """None means that the run does not expire yet."""
    listed_at: float
    """The time by which lists order the run."""


def save(database: Database, copies: Sequence[CopyToSave], *, scrub: bool = True) -> list[str]:
    """Save the runs durably, in one transaction. Return the ids of those that are now stored at their version.

    Only the replacement of a redacted or deleted run needs the `scrub`, which can rewrite SQLite's whole file.
    """
    newest = {each.copy.run: each for each in sorted(copies, key=lambda each: each.version)}
    batch = _Batch(database, newest)
    try:
        while True:
            batch.stage()
            with database.write(lock=LOCK, seconds=batch.seconds) as sql:
                stored = _versions(database, sql, newest)
                changed = [name for name in newest if name not in stored or stored[name][1] < newest[name].version]
                replaced = [stored[name][0] for name in changed if name in stored]
                if batch.insert(sql, changed, replaced):
                    break
    except DatabaseUnavailable:
        batch.give_up()
        raise
    # A repeated call also cleans up, because the call before it may have been killed here.
    if stored or database.folder:
        orphans.sweep(database)
    if scrub and (replaced or len(changed) < len(newest)):
        database.scrub()
    return [name for name in newest if name not in stored or stored[name][1] <= newest[name].version]


def read(database: Database, run_id: str) -> bytes | None:
    """Return the JSON of a submitted run's copy."""
    try:
        return _read(database, run_id)
    except archive.ArchiveError:
        return _read(database, run_id)  # The copy may just have been replaced or deleted, with its files.


def _read(database: Database, run_id: str) -> bytes | None:
    with database.read() as sql:
        own = sa.select(run_copies).where(run_copies.c.mesh == database.mesh, run_copies.c.id == run_id)
        if (copy := sql.execute(own).first()) is None:
            return None
        used = sa.select(bodies.c.address, bodies.c.data).join(body_uses).where(body_uses.c.copy == copy.number)
        rows = sql.execute(used.order_by(body_uses.c.position)).all()
    return load([copy], load(rows))[0]


def load(rows: Sequence[Any], dictionary: Sequence[bytes] = ()) -> list[bytes]:
    """Return the content of rows that have the columns `address` and `data`."""
    addresses = [row.address for row in rows if row.address]
    files = dict(zip(addresses, orphans.in_parallel(archive.read, addresses), strict=True))
    try:
        return [packing.decompress(files[row.address] if row.address else row.data, dictionary) for row in rows]
    except zstandard.ZstdError as error:
        raise DatabaseUnavailable(f"a stored run is damaged. Restore it from a backup: {error}") from None


def heads(database: Database, run_ids: Sequence[str]) -> list[RunHead | None]:
    """Return the heads of submitted runs or child runs."""
    found: dict[str, RunHead] = {}
    with database.read() as sql:
        for batch in batches(run_ids):
            query = sa.select(runs.c.id, runs.c.head).where(runs.c.mesh == database.mesh, runs.c.id.in_(batch))
            found |= {row.id: RunHead.model_validate_json(row.head) for row in sql.execute(query)}
    return [found.get(run_id) for run_id in run_ids]


def delete(database: Database, versions: Mapping[str, int], *, scrub: bool = True, later: bool = False) -> None:
    """Delete each run whose version is at most the given one, and every body that no other run uses.

    Retention deletes runs all the time, so it does without the `scrub`, which can rewrite SQLite's whole file.
    With `later`, the scrub is left to the end of an erasure, or to the file sweeper if the erasure is cut off.
    """
    with database.write(lock=LOCK, seconds=120) as sql:
        stored = _versions(database, sql, versions)
        numbers = [number for name, (number, version) in stored.items() if version <= versions[name]]
        _remove_unused(database, sql, _remove(database, sql, numbers))
        orphans.abandon(database, sql, versions)
        if later:
            database.mark_for_scrubbing(sql)
    if scrub and not later:
        database.scrub()
    orphans.sweep(database)


def ended(database: Database, after: tuple[float, str] | None, limit: int) -> list[tuple[str, int, float]]:
    """Return the id, version and retention start of the submitted runs that can expire, oldest first."""
    order = (run_copies.c.retention_start, run_copies.c.id)
    query = sa.select(run_copies.c.id, run_copies.c.version, run_copies.c.retention_start)
    query = query.where(run_copies.c.mesh == database.mesh, run_copies.c.retention_start.is_not(None))
    if after:
        query = query.where(sa.tuple_(*order) > tuple(after))
    with database.read() as sql:
        return [(row.id, row.version, row.retention_start) for row in sql.execute(query.order_by(*order).limit(limit))]


class _Batch:
    """The runs of one call of `save`. The slow work happens in `stage`, outside the lock."""

    def __init__(self, database: Database, copies: Mapping[str, CopyToSave]) -> None:
        self._database = database
        self._copies = copies
        self._packed = {name: PackedRun(database.mesh, each.copy) for name, each in copies.items()}
        self._searched = {digest for run in self._packed.values() for entry in run.entries for digest in entry.bodies}
        self._entries = {name: [self._run_row(name, each) for each in self._packed[name].entries] for name in copies}
        self._terms: dict[bytes, str] = {}
        self._staged: dict[str | bytes, _Row] = {}
        """The columns `address` and `data` of each run by its id, and of each new body by its digest."""
        self._reserved: list[str] = []
        self.seconds = 30 + sum(len(run.json) for run in self._packed.values()) / 1e6

    def stage(self) -> None:
        """Compress and index the bodies that the database lacks. With an archive, write the files."""
        owners = {digest: name for name, run in self._packed.items() for digest in run.bodies}
        with self._database.read() as sql:
            known = _find_bodies(sql, owners)
        new: list[tuple[str | bytes, str, bytes]] = [
            (name, name, run.data) for name, run in self._packed.items() if name not in self._staged
        ]
        for digest, owner in owners.items():
            data = self._packed[owner].bodies[digest]
            if digest not in known and digest not in self._staged:
                new.append((digest, owner, packing.compress(data)))
            if digest in self._searched and not (digest in known and known[digest].searched):
                self._terms[digest] = _stored_terms(search_text.text_of(jsonvalue.loads(data)))
        if not (folder := self._database.folder):
            self._staged |= {key: {"address": None, "data": data} for key, _, data in new}
            return
        files = {archive.new_address(folder): each for each in new}
        orphans.reserve(self._database, {address: owner for address, (_, owner, _) in files.items()})
        self._reserved += files
        orphans.in_parallel(lambda address: archive.write(address, files[address][2]), files)
        self._staged |= {key: {"address": address, "data": None} for address, (key, _, _) in files.items()}

    def insert(self, sql: sa.Connection, names: Sequence[str], replaced: Sequence[int]) -> bool:
        """Store these runs. If a body was deleted after `stage` saw it, change nothing and return False."""
        digests = {digest: None for name in names for digest in self._packed[name].bodies}
        known = _find_bodies(sql, digests)
        new = [digest for digest in digests if digest not in known]
        unindexed = (self._searched & digests.keys()) - {digest for digest, row in known.items() if row.searched}
        if not (self._staged.keys() >= set(new) and self._terms.keys() >= unindexed):
            return False
        released = _remove(self._database, sql, replaced)
        rows = [{"digest": digest, "terms": self._terms.get(digest), **self._staged[digest]} for digest in new]
        numbers = {digest: row.number for digest, row in known.items()} | _insert(sql, bodies, rows, "digest")
        for digest in known.keys() & unindexed:
            sql.execute(sa.update(bodies).where(bodies.c.number == numbers[digest]).values(terms=self._terms[digest]))
        self._insert_runs(sql, names, numbers)
        _remove_unused(self._database, sql, released)
        keys: list[str | bytes] = [*names, *new]
        used = {self._staged[key]["address"] for key in keys} - {None}
        orphans.keep(sql, used)
        orphans.discard(self._database, sql, set(self._reserved) - used)
        return True

    def give_up(self) -> None:
        """Delete the files of a save that failed. If that fails too, a later sweep deletes them."""
        if self._reserved:
            with suppress(DatabaseUnavailable):
                with self._database.write(lock=LOCK) as sql:
                    orphans.abandon(self._database, sql, self._copies)
                orphans.sweep(self._database)

    def _insert_runs(self, sql: sa.Connection, names: Sequence[str], body_numbers: Mapping[bytes, int]) -> None:
        rows = []
        for name in names:
            copy = self._copies[name]
            row = {"mesh": self._database.mesh, "id": name, "version": copy.version}
            rows.append({**row, "retention_start": copy.retention_start, **self._staged[name]})
        copies = _insert(sql, run_copies, rows, "id")
        record_uses(sql, {copies[name]: self._packed[name].json for name in names})
        rows = [{**row, "copy": copies[name]} for name in names for row in self._entries[name]]
        run_numbers = _insert(sql, runs, rows, "id")
        uses = [
            {"copy": copies[name], "position": position, "body": body_numbers[digest]}
            for name in names
            for position, digest in enumerate(self._packed[name].bodies)
        ]
        searched = [
            {"run": run_numbers[entry.head.id], "body": body_numbers[digest]}
            for name in names
            for entry in self._packed[name].entries
            for digest in entry.bodies
        ]
        for table, links in ((body_uses, uses), (run_bodies, searched)):
            if links:
                sql.execute(sa.insert(table), links)

    def _run_row(self, root: str, entry: SearchEntry) -> _Row:
        head = entry.head
        fields = {"workflow": head.workflow, "status": head.status.value, "tenant": head.tenant, "thread": head.thread}
        terms = [_stored_terms(entry.text), *entry.labels, *search_text.field_labels(fields.items())]
        return {
            "mesh": self._database.mesh,
            "root": root,
            "id": head.id,
            "listed_at": self._copies[root].listed_at,
            "is_child": head.id != root,
            "has_bodies": bool(entry.bodies),
            "labels": " ".join(entry.labels),
            "text": entry.text,
            "head": head.encode(),
            "preview": entry.preview,
            "terms": " ".join(filter(None, terms)),
            **fields,
        }


def _stored_terms(text: str) -> str:
    from rolemesh_broker.database.terms import stored_terms  # NumPy is slow to import, and no read needs it.

    return stored_terms(text)


def _insert(sql: sa.Connection, table: sa.Table, rows: Sequence[_Row], key: str) -> dict[Any, int]:
    """Insert the rows, and return their numbers by the column `key`."""
    if not rows:
        return {}
    return {row[0]: row[1] for row in sql.execute(sa.insert(table).returning(table.c[key], table.c.number), rows)}


def _versions(database: Database, sql: sa.Connection, run_ids: Iterable[str]) -> dict[str, tuple[int, int]]:
    """Return the number and version of each copy that exists."""
    query = sa.select(run_copies.c.id, run_copies.c.number, run_copies.c.version)
    query = query.where(run_copies.c.mesh == database.mesh)
    rows = (row for batch in batches(run_ids) for row in sql.execute(query.where(run_copies.c.id.in_(batch))))
    return {row.id: (row.number, row.version) for row in rows}


def _find_bodies(sql: sa.Connection, digests: Iterable[bytes]) -> dict[bytes, Any]:
    query = sa.select(bodies.c.digest, bodies.c.number, bodies.c.terms.is_not(None).label("searched"))
    return {row.digest: row for each in batches(digests) for row in sql.execute(query.where(bodies.c.digest.in_(each)))}


def _remove(database: Database, sql: sa.Connection, copies: Collection[int]) -> set[int]:
    """Delete copies with the rows that depend on them, and return the bodies that they used."""
    released: set[int] = set()
    for batch in batches(copies):
        released.update(sql.scalars(sa.select(body_uses.c.body).where(body_uses.c.copy.in_(batch))))
        removal = sa.delete(run_copies).where(run_copies.c.number.in_(batch)).returning(run_copies.c.address)
        orphans.discard(database, sql, filter(None, sql.scalars(removal).all()))
    return released


def _remove_unused(database: Database, sql: sa.Connection, candidates: Collection[int]) -> None:
    unused = ~sa.exists().where(body_uses.c.body == bodies.c.number)
    for batch in batches(candidates):
        removal = sa.delete(bodies).where(bodies.c.number.in_(batch), unused).returning(bodies.c.address)
        orphans.discard(database, sql, filter(None, sql.scalars(removal).all()))
