"""AsyncClient is the client for async code. It needs no mesh.yaml, and never starts a store."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self, cast

from rolemesh.client import submission
from rolemesh.client.base import UNCHANGED, BaseClient, as_json_value, ask_leader, describe_repeats, given_inputs
from rolemesh.client.erasure import Erased, Eraser
from rolemesh.client.export import export_run
from rolemesh.client.exposed import Exposed
from rolemesh.client.files import AsyncFiles
from rolemesh.client.inspection.holds import read_holds
from rolemesh.client.inspection.inspector import Inspector
from rolemesh.client.inspection.waits import WaitReader
from rolemesh.client.paging import Page, Pager, When, all_items
from rolemesh.client.reruns.redrive import PreparedRedrive, concurrent_groups, prepare_redrives
from rolemesh.client.reruns.writes import RunWrites, refuse_repeats
from rolemesh.client.run import AsyncRun
from rolemesh.client.target import NoStore, api_connection
from rolemesh.client.tenants import Tenant, check_settings
from rolemesh.client.usage import usage_parameters, usage_query
from rolemesh.client.views import MeshStatus, RedrivePreview, RunIds, RunInfo
from rolemesh.client.watcher import RunWatcher
from rolemesh_broker.process.settings import Settings
from rolemesh_broker.store.archive.copies import MissingCopy
from rolemesh_broker.store.client.archived import ArchiveClientStore
from rolemesh_broker.store.client.store import Submission
from rolemesh_protocol import ids, jsonvalue, tenants
from rolemesh_protocol.access import AuditEntry
from rolemesh_protocol.errors import Code, InvalidInput, NotFound, RolemeshError
from rolemesh_protocol.inbox import events
from rolemesh_protocol.messages.waits import Approval
from rolemesh_protocol.runs.records import DeadLetter, RunStatus
from rolemesh_protocol.runs.role_activity import RoleActivity
from rolemesh_protocol.runs.schedules import ScheduleState
from rolemesh_protocol.usage import UsageRow

if TYPE_CHECKING:
    from rolemesh.client.remote.watcher import RemoteWatcher

_DISCARDS_PER_REQUEST = 500
_DECISIONS = {"approved": "approve", "rejected": "reject", "answered": "answer"}


class AsyncClient(BaseClient):
    """Submits the runs of one mesh, and manages its dead letters, approvals and roles.

    `pages` reads the lists one page at a time, and `inspector` reads a run in the detail that the console shows.
    Each method that has work to do does it in Redis, or else asks a server, whose own client then does the same.
    """

    def __init__(
        self,
        mesh: str | None = None,
        redis_url: str | None = None,
        *,
        database_url: str | None = None,
        url: str | None = None,
        token: str | None = None,
    ) -> None:
        """Give `url` and `token` to use the HTTP API, or `mesh` and `redis_url` to use Redis.

        `mesh` is the `name` in mesh.yaml. Each other argument defaults to its variable, such as ROLEMESH_URL.
        Without `database_url`, an orchestrator reads the database for a client of Redis.
        """
        settings = Settings.load(redis_url=redis_url) if redis_url else Settings.load()
        self._api = api_connection(settings, mesh, url, token, has_store_url=bool(redis_url or database_url))
        if mesh is None and not self._api:
            raise InvalidInput("give the mesh's `url` and a `token`, or its name and `redis_url`")
        if not (mesh is None or (isinstance(mesh, str) and mesh.isidentifier() and mesh.isascii())):
            raise InvalidInput(f"{mesh!r:.80} cannot be a mesh. Give the `name` from its mesh.yaml, or a URL as `url=`")
        self.mesh = mesh or ""
        self._watcher: RunWatcher | RemoteWatcher
        if self._api:
            from rolemesh.client.remote import watcher

            self._store = cast(ArchiveClientStore, NoStore())
            self._watcher = watcher.RemoteWatcher(self._api)
        else:
            self._store = ArchiveClientStore(settings.store_url, self.mesh, database_url or settings.history_url)
            self._watcher = RunWatcher(self._store)
            self._access = self._store.access
        self.pages = Pager(self._store, self._api)
        self.inspector = Inspector(self._store, self._api, self._watcher.wait)
        self.exposed = Exposed(self._store)
        self.files = AsyncFiles(self._store, self._api)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._watcher.close()
        await (self._api or self._store).close()

    # Runs.

    async def submit(
        self,
        workflow: str,
        input: Any = None,
        *,
        id: str | None = None,
        priority: int = 5,
        tenant: str | None = None,
        thread: str | None = None,
        pinned: Sequence[str] = (),
        metadata: Mapping[str, Any] | None = None,
        traceparent: str | None = None,
        start_at: submission.StartTime | None = None,
    ) -> "AsyncRun":
        """Store a new run. The same id gives the same run again, and raises Conflict if the input differs."""
        shared = submission.SharedValues.encode(metadata, pinned)
        start = submission.start_time(start_at)
        tenant = await self._tenant(tenant)
        run = submission.prepare(workflow, input, id, priority, shared, thread, traceparent, tenant, start)
        await self._send([run], shared)
        return AsyncRun(self, run.head.id)

    async def _tenant(self, given: str | None) -> str | None:
        """Return the tenant that a call is for. A tenant's key needs to name none."""
        if submission.check_tenant(given) is None and self._api:
            return (await self._api.identity()).tenant
        return given

    async def _send(self, runs: Sequence[Submission], shared: submission.SharedValues) -> None:
        if not self._api:
            await submission.send(self._store, runs, shared)
            return
        caller = ids.caller_of(runs[0].head.traceparent)
        headers = {"traceparent": caller} if caller else None
        body = submission.as_batch(runs, shared)
        await self._api.send("POST", "runs", "batch", body=body, headers=headers, repeatable=True)

    async def submit_many(
        self,
        workflow: str,
        inputs: Iterable[Any],
        *,
        ids: Iterable[str | None] | None = None,
        priority: int = 5,
        tenant: str | None = None,
        thread: str | None = None,
        pinned: Sequence[str] = (),
        metadata: Mapping[str, Any] | None = None,
        traceparent: str | None = None,
        start_at: submission.StartTime | None = None,
    ) -> list["AsyncRun"]:
        """Store a run for each input. If this raises partway, the error's `accepted` holds the ids that were stored."""
        values = submission.as_list("inputs", inputs)
        shared = submission.SharedValues.encode(metadata, pinned)
        start = submission.start_time(start_at)
        run_ids = [None] * len(values) if ids is None else submission.as_list("ids", ids)
        tenant = await self._tenant(tenant)
        given = [tenants.resolve_id(tenant, str(run_id)) for run_id in run_ids if run_id is not None]
        if len(run_ids) != len(values) or len(set(given)) != len(given):
            raise InvalidInput("give one id for each input, and no id twice")
        runs = [
            submission.prepare(workflow, value, run_id, priority, shared, thread, traceparent, tenant, start)
            for value, run_id in zip(values, run_ids, strict=True)
        ]
        accepted: list[str] = []
        try:
            for chunk in submission.chunks(runs):
                await self._send(chunk, shared)
                accepted += (run.head.id for run in chunk)
        except RolemeshError as error:
            error.accepted = tuple(accepted)
            raise
        if not isinstance(self._watcher, RunWatcher):
            self._watcher.expect(accepted)
        return [AsyncRun(self, run_id) for run_id in accepted]

    async def get(self, id: str, *, tenant: str | None = None) -> "AsyncRun":
        """Return the run with this id, or raise NotFound. `tenant` finds only its runs, also by the id it chose.

        A key that may not read gets the run unchecked, so that it can signal or cancel it.
        """
        tenant = await self._tenant(tenant)
        run = AsyncRun(self, tenants.resolve_id(tenant, id) if tenant else id)
        identity = await self.inspector.identity()
        if identity and identity.tenant not in (None, tenant):
            raise RolemeshError("a tenant's key cannot choose another tenant", code=Code.NOT_PERMITTED)
        if identity is None or identity.may("read"):
            with suppress(MissingCopy):  # A moved run whose copy is lost can still be deleted.
                await run.status()
        return run

    def runs(
        self,
        *,
        status: str | None = None,
        workflow: str | None = None,
        tenant: str | None = None,
        thread: str | None = None,
        search: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        since: When | None = None,
        until: When | None = None,
        children: bool | None = None,
    ) -> AsyncIterator[RunInfo]:
        """Iterate over the runs that pass every filter, newest first, without their outputs.

        `search` is text in a run's input, output, metadata or id. `metadata` gives fields that must be equal.
        `since` and `until` bound the time of submission. By default, only a search lists `children` too.
        """
        fields = {"status": status, "workflow": workflow, "tenant": tenant, "thread": thread}
        return all_items(
            self.pages.runs, **fields, search=search, metadata=metadata, since=since, until=until, children=children
        )

    async def schedules(self) -> list[ScheduleState]:
        """Return the cron triggers that the latest leader had, with their next firings and their last runs."""
        if self._api:
            return (await self._api.get(Page[ScheduleState], "schedules")).items
        return sorted(await self._store.schedules(), key=lambda schedule: schedule.id)

    async def erase(self, *, thread: str | None = None, tenant: str | None = None) -> Erased:
        """Cancel and remove all runs of a thread or a tenant, with its turns, memory, cached results and files.

        With both, this erases that thread of the tenant. If it raises, a part may be left: call it again.
        """
        if self._api:
            body = jsonvalue.dumps({"thread": thread, "tenant": tenant})
            return self._api.decode(Erased, await self._api.send("POST", "erase", body=body, timeout=None))
        kind = "tenant" if thread is None else "thread" + (f" of tenant {tenant}" if tenant else "")
        async with self._audited("erase", str(thread or tenant), kind):
            return await Eraser(self._store, lambda run_id: AsyncRun(self, run_id), tenant, thread).erase()

    # Dead letters.

    def dead_letters(
        self, *, role: str | None = None, code: str | None = None, tenant: str | None = None
    ) -> AsyncIterator[DeadLetter]:
        """Iterate over the open dead letters, newest first."""
        return all_items(self.pages.dead_letters, role=role, code=code, tenant=tenant)

    async def _open_letters(self, letter_ids: Sequence[str]) -> list[DeadLetter]:
        wanted = list(filter(str.isprintable, dict.fromkeys(letter_ids)))
        letters = await self._store.letters(wanted) if wanted else []
        if missing := set(letter_ids) - {letter.id for letter in letters}:
            raise NotFound(f"there is no open dead letter {min(missing)}. It may have been redriven or discarded")
        return letters

    async def dead_letter(self, id: str) -> DeadLetter:
        """Return an open dead letter with its whole payload, even if its envelope held only a reference to that."""
        if self._api:
            return await self._api.get(DeadLetter, "dead-letters", id)
        (letter,) = await self._open_letters([id])
        if letter.run_id and (reference := letter.envelope.get("payload_ref")):
            (payload,) = await self._store.values([(letter.run_id, reference)])
            return letter.model_copy(update={"envelope": {**letter.envelope, "payload": payload}})
        return letter

    async def redrive(self, *letter_ids: str, input: Any = UNCHANGED, repeat_writes: bool = False) -> list["AsyncRun"]:
        """Try these tasks again, and return the runs that go on: a failed run itself, or a fork of one that succeeded.

        If that would repeat a write, this raises WouldRepeatWrites and redrives nothing, unless `repeat_writes` is set.
        """
        if self._api:
            options = {**given_inputs(input=input), "repeat_writes": bool(repeat_writes)}
            redriven = await self._api.post(RunIds, "dead-letters", "redrive", ids=letter_ids, **options)
            return [AsyncRun(self, run_id) for run_id in redriven.ids]
        letters = await self._open_letters(letter_ids)
        redrive = events.Redrive()
        if input is not UNCHANGED:
            if len(letters) != 1:
                raise InvalidInput("a corrected input goes with exactly one dead letter")
            redrive = events.Redrive(corrected=True, input=as_json_value(input))
        prepared = await prepare_redrives(lambda run_id: export_run(self._store, run_id), letters, redrive)
        refuse_repeats([write for each in prepared for write in each.writes], allowed=repeat_writes)
        going_on: dict[str, str] = {}

        async def send(each: PreparedRedrive) -> None:
            details = ("with a corrected input " if redrive.corrected else "") + describe_repeats(each.writes)
            async with self._audited("redrive", each.export.run, details.strip()):
                going_on[each.export.run] = await ask_leader(self._store, each.request()) or each.export.run

        for group in concurrent_groups(prepared, lambda each: each.thread):
            for error in filter(None, await asyncio.gather(*map(send, group), return_exceptions=True)):
                raise error
        return [AsyncRun(self, going_on[each.export.run]) for each in prepared]

    async def preview_redrive(self, *letter_ids: str) -> list[RedrivePreview]:
        """Return what `redrive` would do in each run, or raise what it would raise. This changes nothing."""
        if self._api:
            return (await self._api.post(Page[RedrivePreview], "dead-letters", "preview", ids=letter_ids)).items
        letters = await self._open_letters(letter_ids)
        prepared = await prepare_redrives(lambda run_id: export_run(self._store, run_id), letters, events.Redrive())
        return [
            RedrivePreview(each.export.run, each.export.root.head.status is RunStatus.SUCCEEDED, each.writes)
            for each in prepared
        ]

    async def discard(self, *letter_ids: str) -> None:
        """Close these dead letters. Their runs stay as they are, and can then expire."""
        if self._api:
            await self._api.post(object, "dead-letters", "discard", ids=letter_ids)
            return
        size = _DISCARDS_PER_REQUEST
        chunks = [letter_ids[start : start + size] for start in range(0, len(letter_ids), size)]
        for chunk in chunks:  # An unknown id raises before any dead letter is closed.
            await self._open_letters(chunk)
        for chunk in chunks:
            async with self._audited("discard", chunk[0], f"and {len(chunk) - 1} more" if chunk[1:] else ""):
                await ask_leader(self._store, events.Discard(letters=chunk))

    # Approvals and threads.

    def approvals(self, *, run: str | None = None, tenant: str | None = None) -> AsyncIterator[Approval]:
        """Iterate over the pending approvals, newest first. `run` selects those of that run and its child runs."""
        return all_items(self.pages.approvals, run=run, tenant=tenant)

    async def approval(self, id: str) -> Approval:
        """Return an approval, whether it is pending or decided."""
        if self._api:
            return await self._api.get(Approval, "approvals", id)
        if id.isprintable() and (found := await self._store.approvals([id])):
            return found[0]
        raise NotFound(f"there is no approval {id}. An approval has an id of its own, which `approvals list` shows")

    async def approve(
        self,
        id: str,
        *,
        arguments: Mapping[str, Any] | None = None,
        by: str | None = None,
        note: str | None = None,
        repeat_writes: bool = False,
    ) -> Approval:
        """The same decision twice has no effect, and a different one raises Conflict. `by` defaults to the user's name.

        `arguments` replace all those of a tool call. InvalidInput is raised if they do not match the tool's schema.
        Approving another try of a failed step raises WouldRepeatWrites as `resume` does, unless `repeat_writes` is set.
        """
        changed = as_json_value(arguments)
        if not isinstance(changed, dict | None):
            raise InvalidInput("arguments must be one JSON object, with all of the tool's arguments")
        if self._api:
            return await self._decide(id, "approved", by, note, arguments=changed, repeat_writes=bool(repeat_writes))
        asked = await self.approval(id)
        if asked.kind == "error" and asked.status == "pending":
            export = await export_run(self._store, asked.run_id)
            refuse_repeats(RunWrites(export, asked.run_id).on_approval(id), allowed=repeat_writes)
        return await self._decide(id, "approved", by, note, arguments=changed)

    async def reject(
        self, id: str, *, by: str | None = None, note: str | None = None, release: bool = False
    ) -> Approval:
        """Refuse the request. `release` gives a thread that was handed over back to the roles."""
        return await self._decide(id, "rejected", by, note, release=release)

    async def answer(
        self, id: str, value: Any, *, by: str | None = None, note: str | None = None, release: bool = False
    ) -> Approval:
        """Give the value that was asked for. `release` gives a thread that was handed over back to the roles."""
        return await self._decide(id, "answered", by, note, answer=as_json_value(value), release=release)

    async def _decide(self, id: str, verdict: Any, by: str | None, note: str | None, **rest: Any) -> Approval:
        if self._api:
            body = {"value" if name == "answer" else name: value for name, value in rest.items()}
            return await self._api.post(
                Approval, "approvals", id, _DECISIONS[verdict], by=by or self.actor, note=note, **body
            )
        await self.approval(id)
        decision = events.Decide(approval=id, verdict=verdict, by=by or self.actor, note=note, **rest)
        details = "" if decision.arguments is None else "with changed arguments"
        async with self._audited(_DECISIONS[verdict], id, details, by=decision.by):
            await ask_leader(self._store, decision)
        return await self.approval(id)

    async def release(self, thread: str, *, tenant: str | None = None) -> bool:
        """Give a thread back to the roles, and return whether it had been handed over to a person."""
        key = tenants.thread_key(submission.check_tenant(tenant), submission.check_thread(thread))
        if self._api:
            sent = self._api.send("POST", "threads", thread, "release", query={"tenant": tenant})
            return self._api.decode(dict[str, bool], await sent)["released"]
        async with self._audited("release", thread, f"of tenant {tenant}" if tenant else ""):
            return await self._store.release_thread(key)

    # Tenants.

    async def set_tenant(
        self,
        name: str,
        *,
        weight: float | None = UNCHANGED,
        concurrency: int | None = UNCHANGED,
        usd_per_month: float | None = UNCHANGED,
        usd_per_day: float | None = UNCHANGED,
        tokens_per_day: int | None = UNCHANGED,
    ) -> Tenant:
        """Change a tenant's settings at once. One that is left out stays, and None goes back to mesh.yaml's value."""
        given = {
            "weight": weight,
            "concurrency": concurrency,
            "usd_per_month": usd_per_month,
            "usd_per_day": usd_per_day,
            "tokens_per_day": tokens_per_day,
        }
        changes = {setting: value for setting, value in given.items() if value is not UNCHANGED}
        check_settings(changes)
        if self._api:
            sent = self._api.send("PATCH", "tenants", tenants.check_tenant(name), body=jsonvalue.dumps(changes))
            return self._api.decode(Tenant, await sent)
        async with self._audited("set_tenant", tenants.check_tenant(name), jsonvalue.dumps(changes).decode()):
            await self._store.set_tenant(name, changes)
        return Tenant.of(name, await self._store.tenant_settings(name), await self._store.usage.spending(name))

    async def tenants(self) -> list[Tenant]:
        """Return the tenants that have settings of their own or have spent something this month, by name."""
        if self._api:
            return (await self._api.get(Page[Tenant], "tenants")).items
        stored = await self._store.tenant_settings()
        spending = await self._store.usage.spending()
        return [Tenant.of(name, stored, spending) for name in sorted(filter(None, {*stored, *spending}))]

    async def usage(
        self,
        by: str | Sequence[str] = "tenant",
        *,
        since: When | None = None,
        until: When | None = None,
        tenant: str | None = None,
    ) -> list[UsageRow]:
        """Sum the usage of the UTC days from `since` up to `until`, by any of tenant, workflow, role, model and day."""
        query = usage_query(by, since, until, tenant)
        if self._api:
            return (await self._api.get(Page[UsageRow], "usage", **usage_parameters(query))).items
        return await self._store.usage.rows(query)

    def audit_log(self) -> AsyncIterator[AuditEntry]:
        """Iterate over the record of who changed what, newest first."""
        return all_items(self.pages.audit_log)

    # Roles.

    async def status(self, roles: Sequence[str] = (), *, waits: bool = False) -> MeshStatus:
        """Return the mesh's current counts. The result lists `roles` even if the store knows nothing of them.

        With `waits`, it also says what the oldest unfinished runs wait for, and why each role is held.
        """
        if self._api:
            return await self._api.get(MeshStatus, "roles", role=list(roles), waits=waits)
        counts = await self._store.counts(roles)
        status = MeshStatus.of(counts)
        if not waits:
            return status
        run_waits = await WaitReader(self._store, counts).of_mesh()
        holds = await read_holds(self._store, counts, run_waits)
        held = {name: replace(role, holds=holds[name]) for name, role in status.roles.items()}
        return replace(status, roles=held, waits=tuple(run_waits))

    async def activity(self) -> list[RoleActivity]:
        """Return each role's backlog and attempts in each minute of the last hour."""
        if self._api:
            return (await self._api.get(Page[RoleActivity], "activity")).items
        return await self._store.activity((await self._store.counts()).roles)

    async def pause(self, role: str) -> None:
        """Start no attempt of this role until `unpause` is called. Running attempts finish."""
        await self._set_paused(role, True)

    async def unpause(self, role: str) -> None:
        await self._set_paused(role, False)

    async def _set_paused(self, role: str, paused: bool) -> None:
        if self._api:
            await self._api.send("POST", "roles", role, "pause" if paused else "resume", query={"known": False})
            return
        async with self._audited("pause" if paused else "unpause", role):
            await self._store.set_paused(role, paused)
