"""A client's side of the store: submit, ask and read."""

import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rolemesh_broker.store.connection import AsyncConnection, cancellable, translate_redis_errors
from rolemesh_broker.store.keys import APPROVAL, HEAD, NODE, VALUE
from rolemesh_broker.store.requirements import check_format
from rolemesh_broker.store.runs import StoredRun
from rolemesh_protocol import ids, jsonvalue
from rolemesh_protocol.bounds import DEFAULT_BACKLOG
from rolemesh_protocol.errors import Code, Conflict, NotFound, Overloaded, Unavailable
from rolemesh_protocol.inbox.events import Cancel, ControlRequest, ControlResponse
from rolemesh_protocol.messages.result import Usage
from rolemesh_protocol.messages.waits import Approval
from rolemesh_protocol.runs.calls import JournalEntry
from rolemesh_protocol.runs.export import RunExport
from rolemesh_protocol.runs.records import BreakerState, Catalogue, DeadLetter, RunHead, RunStatus, WorkerInfo

_ANSWER_SECONDS = 60
_PAGE = 200
_STRIDE, _SCAN_SECONDS = 2000, 0.08
"""A filtered page looks at this many entries in one call, during which Redis does nothing else, for this long."""

IndexPosition = tuple[str, bytes]
"""In an index: a score and a member."""


@dataclass(frozen=True, slots=True)
class Submission:
    head: RunHead
    fingerprint: str
    input: bytes


@dataclass(frozen=True, slots=True)
class RoleCounts:
    workers: list[WorkerInfo]
    tickets: int
    running: int
    letters: int
    paused: bool
    breaker: BreakerState | None
    usage: Usage


@dataclass(frozen=True, slots=True)
class MeshCounts:
    leader: str | None
    catalogue: Catalogue | None
    inbox: int
    letters: int
    approvals: int
    runs: dict[RunStatus, int]
    roles: dict[str, RoleCounts]


class ClientStore:
    def __init__(self, url: str, mesh: str) -> None:
        self._connection = AsyncConnection(url, mesh)
        self._url, self._keys, self._redis = url, self._connection.keys, self._connection.redis
        self.reached = False

    async def close(self) -> None:
        await self._connection.close()

    async def _check(self) -> None:
        if not self.reached:
            check_format((await self._connection.read(("GET", self._keys.format)))[0])
            self.reached = True

    async def _call(self, script: str, *args: Any) -> Any:
        await self._check()
        return await self._connection.call(script, *args)

    async def _read(self, *commands: tuple[Any, ...]) -> list[Any]:
        await self._check()
        return await self._connection.read(*commands)

    # Writes.

    async def submit(self, submissions: Sequence[Submission], shared: Sequence[bytes]) -> None:
        """All or none. The runs share a workflow, and these values."""
        first = submissions[0].head
        args: list[Any] = [first.workflow, DEFAULT_BACKLOG, len(shared)]
        for data in shared:
            args += (VALUE + jsonvalue.digest(data), data)
        for run in submissions:
            head = run.head
            stream = self._keys.inbox if head.thread else f"{self._keys.arrivals}{head.priority}"
            args += (head.id, run.fingerprint, head.encode(), VALUE + head.input, run.input, stream)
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
        """None if no orchestrator is running. Then only a cancellation has been recorded."""
        cancelled = event.run_id if isinstance(event, Cancel) else ""
        if not await self._call("client/request", event.kind, event.encode(), cancelled):
            return None
        for _ in range(_ANSWER_SECONDS):
            (popped,) = await self._read(("BLPOP", f"{self._keys.answer}{event.request_id}", 1))
            if popped:
                return ControlResponse.model_validate_json(popped[1])
        raise Unavailable(f"no orchestrator answered in {_ANSWER_SECONDS} s. The next one will carry out the request")

    async def set_paused(self, role: str, paused: bool) -> None:
        await self._call("client/pause_role", role, int(paused))

    # Runs.

    async def _fields(self, wanted: Iterable[tuple[str, str]]) -> list[bytes | None]:
        words = [word for pair in wanted for word in pair]
        return list(await self._call("client/read_run_fields", *words)) if words else []

    async def heads(self, run_ids: Sequence[str]) -> list[RunHead | None]:
        stored = await self._fields((run_id, HEAD) for run_id in run_ids)
        return [RunHead.model_validate_json(head) if head else None for head in stored]

    async def values(self, wanted: Sequence[tuple[str, str | None]]) -> list[Any]:
        """Stored values, by run id and digest. No digest stands for null."""
        found = iter(await self._fields((run_id, VALUE + digest) for run_id, digest in wanted if digest))
        values = []
        for run_id, digest in wanted:
            data = next(found) if digest else b"null"
            if data is None:
                raise NotFound(f"run {run_id} has expired")
            values.append(jsonvalue.loads(data))
        return values

    async def nodes(self, run_id: str) -> dict[str, bytes]:
        with translate_redis_errors(self._url), cancellable():
            scan = self._redis.hscan_iter(self._keys.run + run_id, match=f"{NODE}*", count=5000)
            return {name.decode()[len(NODE) :]: state async for name, state in scan}

    async def node(self, run_id: str, path: str) -> bytes | None:
        state: bytes | None = (await self._read(("HGET", self._keys.run + run_id, NODE + path)))[0]
        return state

    async def history(self, run_id: str, start: int) -> list[dict[str, Any]]:
        (events,) = await self._read(("LRANGE", self._keys.history + run_id, start, -1))
        return [jsonvalue.loads(event) for event in events]

    async def newest_runs(self, status: RunStatus | None) -> AsyncIterator[RunHead]:
        async for page in self._pages(self._keys.runs_in + status if status else self._keys.runs):
            for head in filter(None, await self.heads(page)):
                yield head

    async def _pages(self, index: str) -> AsyncIterator[list[str]]:
        seen: set[bytes] = set()
        start = 0
        while page := (await self._read(("ZREVRANGE", index, start, start + _PAGE - 1)))[0]:
            if fresh := [member.decode() for member in page if member not in seen]:
                yield fresh
            seen.update(page)
            start += _PAGE

    async def _page(
        self, index: str, after: IndexPosition | None, limit: int, part: str = "", *in_head: bytes
    ) -> tuple[list[str], IndexPosition | None]:
        found: list[str] = []
        place, stride = after or ("+inf", b""), _STRIDE if part or in_head else limit
        until = time.monotonic() + _SCAN_SECONDS
        while True:
            members, *rest = await self._call(
                "client/read_page", index, *place, limit - len(found), stride, part, *in_head
            )
            found += (member.decode() for member in members)
            if not rest:
                return found, None
            place = rest[0].decode(), rest[1]
            if len(found) == limit or time.monotonic() >= until:
                return found, place

    async def page_of_runs(
        self, status: str | None, fields: Mapping[str, str], part: str, after: IndexPosition | None, limit: int
    ) -> tuple[list[RunHead], IndexPosition | None]:
        """Those whose ids hold `part`, and whose heads have these fields."""
        index = self._keys.runs_in + status if status else self._keys.runs
        in_head = (jsonvalue.dumps({name: value})[1:-1] for name, value in fields.items())
        found, place = await self._page(index, after, limit, part, *in_head)
        return list(filter(None, await self.heads(found))), place

    async def page_of_approvals(
        self, part: str, after: IndexPosition | None, limit: int
    ) -> tuple[list[Approval], IndexPosition | None]:
        found, place = await self._page(self._keys.approvals, after, limit, part)
        return await self.approvals(found), place

    async def page_of_letters(
        self, role: str | None, after: IndexPosition | None, limit: int
    ) -> tuple[list[DeadLetter], IndexPosition | None]:
        index = self._keys.dead_letters_of_role + role if role else self._keys.dead_letter_index
        found, place = await self._page(index, after, limit)
        return await self.letters(found) if found else [], place

    async def endings(self) -> AsyncGenerator[list[str]]:
        """The ids of runs as they end, with an empty list once listening and after each quiet second."""
        with translate_redis_errors(self._url):
            async with self._redis.pubsub() as channel:
                with cancellable():
                    await channel.subscribe(self._keys.ended)
                while True:
                    with cancellable():
                        message = await channel.get_message(timeout=1)
                    ended = message and message["type"] == "message"
                    yield message["data"].decode().split("\n") if ended else []

    async def journals(self, keys: Sequence[str]) -> list[list[JournalEntry]]:
        return list(
            map(JournalEntry.decode_all, await self._read(*(("HGETALL", self._keys.journal + key) for key in keys)))
        )

    async def definition(self, digest: str) -> bytes | None:
        stored: bytes | None = (await self._read(("HGET", self._keys.definitions, digest)))[0]
        return stored

    async def catalogue(self) -> Catalogue | None:
        """None until an orchestrator has led the mesh."""
        (stored,) = await self._read(("GET", self._keys.catalogue))
        return Catalogue.model_validate_json(stored) if stored else None

    async def whole_run(self, run_id: str) -> RunExport | None:
        history = await self.history(run_id, 0)  # First, so that it names no value that the rest lacks.
        (fields,) = await self._read(("HGETALL", self._keys.run + run_id))
        if not fields:
            return None
        stored = StoredRun.of(fields)
        return RunExport(
            head=stored.head,
            nodes={path: jsonvalue.loads(state) for path, state in stored.nodes.items()},
            values={digest: jsonvalue.loads(value) for digest, value in stored.values.items()},
            history=history,
            approvals=[jsonvalue.loads(data) for name, data in fields.items() if name.startswith(APPROVAL.encode())],
        )

    # People.

    async def approvals(self, approval_ids: Sequence[str]) -> list[Approval]:
        found = await self._read(
            *(("HGET", self._keys.run + ids.run_of(each), APPROVAL + each) for each in approval_ids)
        )
        return [Approval.model_validate(jsonvalue.loads(approval)) for approval in found if approval]

    async def pending_approvals(self) -> AsyncIterator[Approval]:
        async for page in self._pages(self._keys.approvals):
            for approval in await self.approvals(page):
                yield approval

    async def release_thread(self, thread: str) -> bool:
        return bool((await self._read(("DEL", self._keys.handover + thread)))[0])

    # Dead letters and roles.

    async def letters(self, letter_ids: Sequence[str]) -> list[DeadLetter]:
        (found,) = await self._read(("HMGET", self._keys.letters, *letter_ids))
        return [DeadLetter.model_validate(jsonvalue.loads(letter)) for letter in found if letter]

    async def newest_letters(self, role: str | None) -> AsyncIterator[DeadLetter]:
        async for page in self._pages(self._keys.dead_letters_of_role + role if role else self._keys.dead_letter_index):
            for letter in await self.letters(page):
                yield letter

    async def census(self, also: Sequence[str] = ()) -> MeshCounts:
        keys = self._keys
        (
            clock,
            leader,
            catalogue,
            letters,
            approvals,
            until,
            info,
            ticketed,
            paused,
            breakers,
            *sizes,
        ) = await self._read(
            ("TIME",),
            ("HMGET", keys.leader, "id", "until"),
            ("GET", keys.catalogue),
            ("HLEN", keys.letters),
            ("ZCARD", keys.approvals),
            ("ZRANGE", keys.workers, 0, -1, "WITHSCORES"),
            ("HGETALL", keys.worker_info),
            ("SMEMBERS", keys.ticket_roles),
            ("SMEMBERS", keys.paused),
            ("HGETALL", keys.breakers),
            *(("ZCARD", keys.runs_in + status) for status in RunStatus),
            *(("XLEN", stream) for stream in keys.inbox_streams),
        )
        runs, inbox = sizes[: len(RunStatus)], sum(sizes[len(RunStatus) :])
        now = clock[0] * 1000 + clock[1] / 1000
        known = Catalogue.model_validate_json(catalogue) if catalogue else None
        alive = {worker for worker, at in zip(until[::2], until[1::2], strict=True) if float(at) > now}
        workers = [WorkerInfo.model_validate_json(info[worker]) for worker in sorted(alive & info.keys())]
        current = dict.fromkeys([*also, *(known.roles if known else ()), *(worker.role for worker in workers)])
        names = list(current | dict.fromkeys(sorted(role.decode() for role in {*ticketed, *paused})))
        counts = iter(
            await self._read(
                *(("SCARD", keys.leases + worker.id) for worker in workers),
                *(("HLEN", keys.tickets + role) for role in names),
                *(("HGETALL", keys.usage + role) for role in names),
                *(("ZCARD", keys.dead_letters_of_role + role) for role in names),
            )
        )
        running, tickets = {w.id: next(counts) for w in workers}, {role: next(counts) for role in names}
        usage = {role: {name.decode(): float(total) for name, total in next(counts).items()} for role in names}
        roles = {}
        for role in names:
            crew, breaker = [worker for worker in workers if worker.role == role], breakers.get(role.encode())
            found = RoleCounts(
                crew,
                tickets[role],
                sum(running[worker.id] for worker in crew),
                next(counts),
                role.encode() in paused,
                BreakerState.model_validate_json(breaker) if breaker else None,
                Usage.model_validate(usage[role]),
            )
            if role in current or found.tickets or found.letters or found.paused:
                roles[role] = found
        led = leader[0].decode() if leader[0] and float(leader[1]) > now else None
        return MeshCounts(led, known, inbox, letters, approvals, dict(zip(RunStatus, runs, strict=True)), roles)
