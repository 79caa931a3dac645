"""A client uses this module to submit runs, send requests to the leader and read from Redis."""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, get_args

from rolemesh_broker.store.client.access import AccessStore
from rolemesh_broker.store.client.followers import EntryId, Followers, Progress, TextEntry
from rolemesh_broker.store.client.usage import UsageStore
from rolemesh_broker.store.client.waits import WaitStore
from rolemesh_broker.store.connection import AsyncConnection, cancellable, translate_redis_errors
from rolemesh_broker.store.exports import ExportBuilder, decode_run
from rolemesh_broker.store.history.access import History
from rolemesh_broker.store.history.markers import STATUS_LETTERS, Marker, marker_field
from rolemesh_broker.store.keys import APPROVAL, ARCHIVE, HEAD, NODE, VALUE
from rolemesh_broker.store.requirements import check_format
from rolemesh_broker.store.runs import as_hash
from rolemesh_broker.store.subscription import Listener, Subscription
from rolemesh_broker.store.tenants import DEFAULTS, decode_settings
from rolemesh_protocol import ids, jsonvalue
from rolemesh_protocol.bounds import DEFAULT_BACKLOG
from rolemesh_protocol.errors import Code, Conflict, NotFound, Overloaded, Unavailable
from rolemesh_protocol.inbox.events import Cancel, ControlRequest, ControlResponse
from rolemesh_protocol.messages.result import Usage
from rolemesh_protocol.messages.waits import Approval
from rolemesh_protocol.packing import compress, unpack
from rolemesh_protocol.runs.calls import JournalEntry
from rolemesh_protocol.runs.export import Export, RunExport
from rolemesh_protocol.runs.records import (
    BreakerState,
    Catalogue,
    DeadLetter,
    RoleContract,
    RunHead,
    RunStatus,
    WorkerInfo,
)
from rolemesh_protocol.runs.role_activity import (
    BACKOFF_GROUPS,
    MINUTES_KEPT,
    ActivityMeasure,
    BackoffGroup,
    RoleActivity,
)
from rolemesh_protocol.runs.schedules import ScheduleState

_RESPONSE_SECONDS = 60
_JOURNALS_IN_A_CALL = 50

IndexPosition = tuple[str, bytes]
"""A position in a sorted set, as a score and a member."""


@dataclass(frozen=True, slots=True)
class Submission:
    """A Submission is a new run in the form in which it is stored."""

    head: RunHead
    fingerprint: str
    input: bytes


@dataclass(frozen=True, slots=True)
class RoleCounts:
    """RoleCounts holds one role's workers, load and state."""

    workers: list[WorkerInfo]
    tickets: int
    running: int
    letters: int
    paused: bool
    breaker: BreakerState | None
    usage: Usage
    backoffs: list[BackoffGroup]


@dataclass(frozen=True, slots=True)
class MeshCounts:
    """MeshCounts holds what the store knows about the mesh's leader, backlog and roles."""

    leader: str | None
    catalogue: Catalogue | None
    inbox: int
    letters: int
    approvals: int
    runs: dict[RunStatus, int]
    roles: dict[str, RoleCounts]


class ClientStore:
    """A ClientStore is a client's access to one mesh in Redis. All of its lists are sorted newest first."""

    def __init__(self, url: str, mesh: str, database_url: str | None) -> None:
        self._connection = AsyncConnection(url, mesh)
        self._keys = self._connection.keys
        self._mesh = mesh
        self._subscription = Subscription(self._connection)
        self.followers = Followers(self._subscription, self._keys)
        self.history_database = History(self._connection, database_url, self._subscription)
        self.access = AccessStore(self._connection, self.history_database)
        self.usage = UsageStore(self._connection.keys, self._read, self.history_database)
        self.waits = WaitStore(self._connection)
        self.scan_size = 2000
        """A filtered page examines this many entries in one script call, during which Redis does nothing else."""
        self.scan_seconds = 0.08
        """A filtered page stops searching after this time, even if it is not full."""
        self.reached = False
        """Whether Redis has answered at least once, with a data format that this release can read."""

    async def close(self) -> None:
        self.followers.stop()
        await self.history_database.close()
        await self._subscription.close()
        await self._connection.close()

    async def _check_format_once(self) -> None:
        if not self.reached:
            check_format((await self._connection.read(("GET", self._keys.format)))[0])
            self.reached = True

    async def _call(self, script: str, *args: Any) -> Any:
        await self._check_format_once()
        return await self._connection.call(script, *args)

    async def _read(self, *commands: tuple[Any, ...]) -> list[Any]:
        await self._check_format_once()
        return await self._connection.read(*commands)

    # Writes.

    async def submit(self, submissions: Sequence[Submission], shared: Sequence[bytes]) -> None:
        """Store all of the runs or none. They have one workflow, and each also gets the `shared` values."""
        first = submissions[0].head
        args: list[Any] = [first.workflow, DEFAULT_BACKLOG, len(shared)]
        for data in shared:
            args += (VALUE + jsonvalue.digest(data), compress(data))
        for run in submissions:
            head = run.head
            # The run's place in the inbox is its priority, followed by a digest of its thread if it has one.
            place = f"{head.priority}{jsonvalue.digest(head.thread_key.encode()) if head.thread else ''}"
            args += (head.id, run.fingerprint, head.encode(), VALUE + head.input, compress(run.input), place)
        match await self._call("client/submit", *args):
            case [b"conflict", run_id]:
                raise Conflict(f"run {run_id.decode()} already exists, with another workflow or input")
            case [b"backlog", limit]:
                raise Overloaded(
                    f"the mesh takes no more than {limit:,} unfinished runs. "
                    "Try again later, add workers, or raise `max_backlog` in mesh.yaml"
                )
            case [b"unknown", catalogue]:
                known = ", ".join(Catalogue.model_validate_json(catalogue).workflows) or "none"
                message = f"the running mesh has no workflow {first.workflow!r}. It has: {known}"
                raise NotFound(message, code=Code.UNKNOWN_WORKFLOW)

    async def request(self, event: ControlRequest) -> ControlResponse | None:
        """Send a request and return the leader's response. With no leader, return None and store only a Cancel."""
        cancelled = event.run_id if isinstance(event, Cancel) else ""
        if not await self._call("client/request", event.kind, event.encode(), cancelled):
            return None
        return await self._wait_for_response(event.request_id, "The next one will carry out the request")

    async def _wait_for_response(self, request_id: str | None, advice: str) -> ControlResponse:
        for _ in range(_RESPONSE_SECONDS):
            (popped,) = await self._read(("BLPOP", f"{self._keys.answer}{request_id}", 1))
            if popped:
                return ControlResponse.model_validate_json(popped[1])
        raise Unavailable(f"no orchestrator answered in {_RESPONSE_SECONDS} s. {advice}")

    async def set_paused(self, role: str, paused: bool) -> None:
        await self._call("client/pause_role", role, int(paused))

    # Tenants.

    async def set_tenant(self, tenant: str, changes: Mapping[str, float | None]) -> None:
        """Change these settings of the tenant. None removes a setting."""
        words = (word for name, value in changes.items() for word in (name, "" if value is None else str(value)))
        await self._call("client/set_tenant", tenant, *words)

    async def tenant_settings(self, tenant: str | None = None) -> dict[str, dict[str, float]]:
        """Return the stored settings of this tenant or of all, by name, together with the defaults."""
        if tenant is None:
            (found,) = await self._read(("HGETALL", self._keys.tenants))
            return {name.decode(): decode_settings(stored) for name, stored in found.items()}
        (found,) = await self._read(("HMGET", self._keys.tenants, DEFAULTS, tenant))
        return dict(zip((DEFAULTS, tenant), map(decode_settings, found), strict=True))

    # Runs.

    async def _fields(self, wanted: Iterable[tuple[str, str]]) -> list[bytes | None]:
        words = [word for pair in wanted for word in pair]
        return list(await self._call("client/read_run_fields", *words)) if words else []

    async def heads(self, run_ids: Sequence[str]) -> list[RunHead | None]:
        stored = await self._fields((run_id, HEAD) for run_id in run_ids)
        return [RunHead.model_validate_json(head) if head else None for head in stored]

    async def markers(self, root_ids: Sequence[str]) -> list[Marker | None]:
        """Return the marker of each of these submitted runs, or None if it has not moved to the history database."""
        found = (await self._read(("HMGET", self._keys.moved, *map(marker_field, root_ids))))[0] if root_ids else []
        return [Marker.decode(marker) if marker else None for marker in found]

    async def are_moved(self, root_ids: Sequence[str]) -> list[bool]:
        """A run's rows in the database count only if this is true, as a restored or deleted run may have left some."""
        return [marker is not None for marker in await self.markers(root_ids)]

    async def values(self, wanted: Sequence[tuple[str, str | None]]) -> list[Any]:
        """Read one value for each pair of run id and digest. A digest of None stands for the value null."""
        found = iter(await self._fields((run_id, VALUE + digest) for run_id, digest in wanted if digest))
        values = []
        for run_id, digest in wanted:
            data = next(found) if digest else b"null"
            if data is None:
                raise NotFound(f"run {run_id} has expired")
            values.append(jsonvalue.loads(unpack(data)))
        return values

    async def nodes(self, run_id: str) -> dict[str, bytes]:
        with translate_redis_errors(self._connection.url), cancellable():
            scan = self._connection.redis.hscan_iter(self._keys.run + run_id, match=f"{NODE}*", count=5000)
            return {name.decode().removeprefix(NODE): state async for name, state in scan}

    async def node(self, run_id: str, path: str) -> bytes | None:
        state: bytes | None = (await self._read(("HGET", self._keys.run + run_id, NODE + path)))[0]
        return state

    async def history(self, run_id: str, start: int) -> list[dict[str, Any]]:
        (events,) = await self._read(("LRANGE", self._keys.history + run_id, start, -1))
        decoded: list[dict[str, Any]] = jsonvalue.loads(b"[%b]" % b",".join(events))  # One call is much faster.
        return decoded

    async def page(
        self, index: str, after: IndexPosition | None, limit: int, id_part: str = "", *head_parts: bytes
    ) -> tuple[list[str], IndexPosition | None]:
        """Return up to `limit` matching members of an index, and the position to continue from, if any."""
        found: list[str] = []
        position = after or ("+inf", b"")
        scan_size = self.scan_size if id_part or head_parts else limit
        deadline = time.monotonic() + self.scan_seconds
        while True:
            members, *last = await self._call(
                "client/read_page", index, *position, limit - len(found), scan_size, id_part, *head_parts
            )
            found += (member.decode() for member in members)
            if not last:
                return found, None
            position = last[0].decode(), last[1]
            if len(found) == limit or time.monotonic() >= deadline:
                return found, position

    async def page_of_approvals(
        self, id_part: str, after: IndexPosition | None, limit: int
    ) -> tuple[list[Approval], IndexPosition | None]:
        found, position = await self.page(self._keys.approvals, after, limit, id_part)
        return await self.approvals(found), position

    async def page_of_letters(
        self, role: str | None, id_part: str, after: IndexPosition | None, limit: int
    ) -> tuple[list[DeadLetter], IndexPosition | None]:
        index = self._keys.dead_letters_of_role + role if role else self._keys.dead_letter_index
        found, position = await self.page(index, after, limit, id_part)
        return await self.letters(found) if found else [], position

    async def text_entries(self, root_id: str, after: EntryId, most: int) -> list[TextEntry]:
        """Read part of the text log of a submitted run."""
        (entries,) = await self._read(self._text_command(root_id, after, most))
        return _decode_text(entries)

    async def progress(self, run_id: str, start: int, after: EntryId, most: int) -> Progress | None:
        """Read what `heads`, `history` and `text_entries` would, in one round trip. None if the run is not in Redis."""
        root_id = ids.root_of(run_id)
        head, events, entries, *location = await self._read(
            ("HGET", self._keys.run + run_id, HEAD),
            ("LRANGE", self._keys.history + run_id, start, -1),
            self._text_command(root_id, after, most),
            *self._location_commands(root_id),
        )
        if not head or any(location):
            return None
        has_ended = RunHead.model_validate_json(head).status.ended
        return Progress(has_ended, list(map(jsonvalue.loads, events)), _decode_text(entries))

    def _text_command(self, root_id: str, after: EntryId, most: int) -> tuple[Any, ...]:
        return "XRANGE", self._keys.text + root_id, f"({after[0]}-{after[1]}", "+", "COUNT", most

    def _location_commands(self, root_id: str) -> list[tuple[str, ...]]:
        """These read the address of the run's archive file, and its marker. A run that is in Redis has neither."""
        return [("HGET", self._keys.run + root_id, ARCHIVE), ("HGET", self._keys.moved, marker_field(root_id))]

    def listen_for_endings(self, listener: Listener | None) -> None:
        """Pass the ids of runs to the listener as they end, one a line. None removes the listener."""
        if listener:
            self._subscription.add(self._keys.ended, listener)
        else:
            self._subscription.remove(self._keys.ended)

    async def journals(self, keys: Sequence[str]) -> list[list[JournalEntry]]:
        found = []
        for start in range(0, len(keys), _JOURNALS_IN_A_CALL):
            wanted = (self._keys.journal + key for key in keys[start : start + _JOURNALS_IN_A_CALL])
            found += await self._call("read_hashes", *wanted)
        return [JournalEntry.decode_all(as_hash(words)) for words in found]

    async def journal(self, run_id: str, key: str) -> list[JournalEntry]:
        """Return the journal of one of this run's tasks."""
        return (await self.journals([key]))[0]

    async def definition(self, digest: str) -> bytes | None:
        stored: bytes | None = (await self._read(("HGET", self._keys.definitions, digest)))[0]
        return stored

    async def schedules(self) -> list[ScheduleState]:
        (stored,) = await self._read(("HVALS", self._keys.schedules))
        return list(map(ScheduleState.model_validate_json, stored))

    async def catalogue(self) -> Catalogue | None:
        """Return the catalogue, or None if no orchestrator has led the mesh yet."""
        (stored,) = await self._read(("GET", self._keys.catalogue))
        return Catalogue.model_validate_json(stored) if stored else None

    async def contract(self, role: str) -> RoleContract | None:
        (stored,) = await self._read(("HGET", self._keys.contracts, role))
        return RoleContract.model_validate_json(stored) if stored else None

    async def _read_run(self, run_id: str) -> RunExport | None:
        history = await self.history(run_id, 0)  # Read it first, so that the hash has every value it refers to.
        (words,) = await self._call("read_hashes", self._keys.run + run_id)
        return decode_run(as_hash(words), history) if words else None

    async def export(self, run_id: str) -> Export | None:
        """Return the run with its children and journals, or None if it does not exist. The summary is empty.

        A fork's export includes the children that it shares with its original, for as long as those are stored.
        """
        builder = ExportBuilder(self._mesh, run_id)
        while builder.pending:
            builder.add([await self._read_run(each) for each in builder.pending])
        if run_id not in builder.runs:
            return None
        keys = builder.journal_keys()
        journals = {key: entries for key, entries in zip(keys, await self.journals(keys), strict=True) if entries}
        return builder.build(journals, await self.definition(builder.runs[run_id].head.definition or ""))

    # Approvals and threads.

    async def approvals(self, approval_ids: Sequence[str]) -> list[Approval]:
        found = await self._read(
            *(("HGET", self._keys.run + ids.run_of(each), APPROVAL + each) for each in approval_ids)
        )
        return [Approval.model_validate(jsonvalue.loads(approval)) for approval in found if approval]

    async def release_thread(self, thread: str) -> bool:
        """Give a thread back to the agents. Return whether it had been handed over to a person."""
        return bool((await self._read(("DEL", self._keys.handover + thread)))[0])

    # Dead letters and roles.

    async def letters(self, letter_ids: Sequence[str]) -> list[DeadLetter]:
        (found,) = await self._read(("HMGET", self._keys.dead_letters, *letter_ids))
        return [DeadLetter.model_validate(jsonvalue.loads(letter)) for letter in found if letter]

    async def activity(self, roles: Iterable[str]) -> list[RoleActivity]:
        ((now, _),) = await self._read(("TIME",))
        first = now // 60 - MINUTES_KEPT + 1
        minutes = await self._read(*(("HGETALL", f"{self._keys.activity}{first + n}") for n in range(MINUTES_KEPT)))
        found = []
        for role in roles:
            fields = {measure: f"{measure} {role}".encode() for measure in get_args(ActivityMeasure)}
            series = {measure: [int(minute.get(field, 0)) for minute in minutes] for measure, field in fields.items()}
            found.append(RoleActivity(role=role, since=datetime.fromtimestamp(first * 60, UTC), **series))
        return found

    async def counts(self, extra_roles: Sequence[str] = ()) -> MeshCounts:
        """Count the mesh's work. The result lists `extra_roles` even if the store knows nothing about them."""
        keys = self._keys
        clock, (leader, leads_until), stored_catalogue, letters, approvals, moved, *sizes = await self._read(
            ("TIME",),
            ("HMGET", keys.leader, "id", "until"),
            ("GET", keys.catalogue),
            ("HLEN", keys.dead_letters),
            ("ZCARD", keys.approvals),
            ("HMGET", keys.moved_totals, *STATUS_LETTERS),
            *(("ZCARD", keys.runs_in + status) for status in RunStatus),
            *(("XLEN", stream) for stream in keys.inbox_streams),
        )
        now = clock[0] * 1000 + clock[1] / 1000
        catalogue = Catalogue.model_validate_json(stored_catalogue) if stored_catalogue else None
        runs = dict(zip(RunStatus, sizes, strict=False))
        for status, count in zip(STATUS_LETTERS.values(), moved, strict=True):
            runs[status] += int(count or 0)
        return MeshCounts(
            leader=leader.decode() if leader and float(leads_until) > now else None,
            catalogue=catalogue,
            inbox=sum(sizes[len(RunStatus) :]),
            letters=letters,
            approvals=approvals,
            runs=runs,
            roles=await self._role_counts([*extra_roles, *(catalogue.roles if catalogue else ())], now),
        )

    async def _role_counts(self, known_roles: list[str], now: float) -> dict[str, RoleCounts]:
        """Count the known roles, and any other role that has workers, tickets or dead letters, or is paused."""
        keys = self._keys
        alive, infos, with_tickets, paused, breakers, backoffs = await self._read(
            ("ZRANGEBYSCORE", keys.workers, f"({now}", "+inf"),
            ("HGETALL", keys.worker_info),
            ("SMEMBERS", keys.ticket_roles),
            ("SMEMBERS", keys.paused),
            ("HGETALL", keys.breakers),
            ("HGETALL", keys.role_backoffs),
        )
        workers = [WorkerInfo.model_validate_json(infos[worker]) for worker in sorted(infos.keys() & alive)]
        current = [*known_roles, *(worker.role for worker in workers)]
        names = dict.fromkeys([*current, *sorted(role.decode() for role in {*with_tickets, *paused})])
        commands = [("SCARD", keys.leases + worker.id) for worker in workers]
        for role in names:
            commands += [("HLEN", keys.tickets + role), ("ZCARD", keys.dead_letters_of_role + role)]
            commands += [("HGETALL", keys.usage + role)]
        replies = iter(await self._read(*commands))
        leases = {worker.id: next(replies) for worker in workers}
        roles = {}
        for role in names:
            breaker = breakers.get(role.encode())
            counts = RoleCounts(
                workers=[worker for worker in workers if worker.role == role],
                running=sum(leases[worker.id] for worker in workers if worker.role == role),
                tickets=next(replies),
                letters=next(replies),
                usage=Usage.model_validate({name.decode(): float(total) for name, total in next(replies).items()}),
                paused=role.encode() in paused,
                breaker=BreakerState.model_validate_json(breaker) if breaker else None,
                backoffs=BACKOFF_GROUPS.validate_json(backoffs.get(role.encode(), b"[]")),
            )
            if role in current or counts.tickets or counts.letters or counts.paused or counts.backoffs:
                roles[role] = counts
        return roles


def _decode_text(entries: list[tuple[bytes, dict[bytes, bytes]]]) -> list[TextEntry]:
    return [TextEntry.decode(entry_id, fields[b"entry"]) for entry_id, fields in entries]
