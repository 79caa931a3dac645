"""This module connects a command to its mesh: at ROLEMESH_URL, or else at ROLEMESH_REDIS_URL or in the local stack."""

import asyncio
import os
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Mapping
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from rolemesh.cli.output import TABLE_ROWS, print_note
from rolemesh.client.asynchronous import AsyncClient
from rolemesh.client.run import AsyncRun
from rolemesh.client.views import Identity, MeshStatus, RunWait, WorkflowSummary
from rolemesh.local import Stack, attach
from rolemesh.local.folder import folder_beside
from rolemesh_broker.process.mesh_file import for_client, read_mesh
from rolemesh_protocol.access import Scope
from rolemesh_protocol.errors import Conflict, InvalidInput, NotFound, Unavailable
from rolemesh_protocol.mesh.graph import reachable_roles
from rolemesh_protocol.mesh.model import Mesh
from rolemesh_protocol.wording import count, suggest_or_list

T = TypeVar("T")

_REPORT_AFTER_SECONDS = 3
_WAITS_SECONDS = 0.5
_HTTP_NOTES_SECONDS = 2
_RUNS_LOOKED_AT = 3
"""A command that waits asks this often what its oldest few runs wait for."""
_LEASE_POLLS = 40


def is_over_http() -> bool:
    return bool(os.environ.get("ROLEMESH_URL"))


def is_local() -> bool:
    return not (os.environ.get("ROLEMESH_REDIS_URL") or is_over_http())


def refuse_over_http(what: str) -> None:
    if is_over_http():
        raise InvalidInput(f"{what} does not work over HTTP. Unset ROLEMESH_URL to work with a mesh on this machine")


def require(kind: str, name: str, known: Mapping[str, object]) -> None:
    """Raise NotFound, with a suggestion, unless the mesh has this workflow or role."""
    if name not in known:
        advice = suggest_or_list(name, known)
        raise NotFound(f"the mesh has no {kind} {name!r}. {advice}")


class MeshConnection:
    """Gives a command its client. With no store configured, it also starts the local processes that are needed."""

    def __init__(self, mesh_file: Path) -> None:
        self.mesh_file = mesh_file
        self._name = None if is_over_http() else self.mesh.name
        self._identity: Identity | None = None
        self.client: AsyncClient
        self.stack: Stack | None = None
        self._attached = ExitStack()
        self._roles: set[str] | None = None
        """The roles that the command waits for, or None if that is not known."""
        self._add_thread: Callable[[str], None] | None = None
        """This starts one more role's worker, if the roles run in this process."""

    @cached_property
    def mesh(self) -> Mesh:
        """Over HTTP, only `eval` reads mesh.yaml. A file that happens to be here may be that of another mesh."""
        if is_over_http() and not self.mesh_file.exists():
            raise InvalidInput(f"this command needs {self.mesh_file} even over HTTP. Name the file with --mesh")
        return read_mesh(self.mesh_file, for_client).mesh

    @property
    def role_names(self) -> list[str]:
        """The roles in mesh.yaml, of which the store may not know yet."""
        return [] if is_over_http() else list(self.mesh.roles)

    def workflow(self, name: str) -> WorkflowSummary:
        """Describe a workflow, or raise NotFound. Call this before `run`."""
        if is_over_http():
            return self.run(lambda _: self.client.inspector.workflow(name))
        require("workflow", name, self.mesh.workflows)
        return WorkflowSummary.of(self.mesh, name)

    def may(self, scope: Scope) -> bool:
        return self._identity is None or self._identity.may(scope)

    async def status(self) -> MeshStatus | None:
        """Return the mesh's status, or None if the command's key may not read it."""
        is_confined = self._identity and self._identity.tenant is not None
        return await self.client.status() if self.may("read") and not is_confined else None

    def run(self, work: Callable[["MeshConnection"], Awaitable[T]]) -> T:
        """Connect, and run `work` on a new event loop. Locally this starts only the store; `work` may start more."""

        async def connected() -> T:
            redis_url = self.stack.url if self.stack else None
            database_url = folder_beside(self.mesh_file).database_url if self.stack else None
            async with AsyncClient(self._name, redis_url, database_url=database_url) as self.client:
                self._identity = await self.client.inspector.identity()
                return await work(self)

        with self._attached:
            if is_local():
                self.stack = self._attached.enter_context(attach(self.mesh_file))
            return asyncio.run(connected())

    async def start(self, workers: Mapping[str, int], *, embedded: bool = True, metrics: bool = False) -> None:
        """Have the local stack run the orchestrator and these workers, and wait until all of them have registered."""
        wanted = attach(self.mesh_file, orchestrator=True, workers=workers, embedded=embedded, metrics=metrics)
        self.stack = stack = self._attached.enter_context(wanted)
        await asyncio.sleep(0)  # A Ctrl-C from the time that attaching blocked is raised here. redis-py would lose it.
        if stack.stale:
            print_note(
                f"note: {self.mesh_file} has changed since the running mesh started. Restart it to use the change"
            )
        report_at = time.monotonic() + 15
        while True:
            stack.check()
            status = await self.client.status(list(workers))
            pids = set(stack.pids().values())
            missing = [role for role, number in workers.items() if len(pids & {*status.roles[role].pids}) < number]
            if status.leader and not missing:
                return
            if time.monotonic() > report_at:
                print_note(f"still starting: {', '.join(missing) or 'the orchestrator'}. See .rolemesh/logs")
                report_at += 30
            await asyncio.sleep(0.02)

    async def _start_in_process(self, roles: Collection[str]) -> None:
        """Run the orchestrator and these workers as threads of this command, so that a debugger reaches them."""
        from rolemesh.local.in_process import InProcessMesh, read_for_debugging
        from rolemesh_broker.process.logs import configure_logs
        from rolemesh_broker.process.settings import Settings

        for _ in range(_LEASE_POLLS):  # A process that was killed keeps its lease for some seconds.
            status = await self.client.status(list(roles))
            if not (status.leader or any(status.roles[role].workers for role in roles)):
                break
            await asyncio.sleep(0.25)
        else:
            raise Conflict("other processes run this mesh, and would take the tasks. Stop them to use --in-process")
        document = read_for_debugging(self.mesh_file, roles)
        local = (
            {"redis_url": self.stack.url, "database_url": folder_beside(self.mesh_file).database_url}
            if self.stack
            else {}
        )
        settings = Settings.load(**local, log_level=os.environ.get("ROLEMESH_LOG_LEVEL") or "warning")
        configure_logs(settings, document.mesh)
        mesh = InProcessMesh(document, self.mesh_file, settings, self._attached)
        mesh.start(roles)
        self._add_thread = lambda role: mesh.add_worker(read_for_debugging(self.mesh_file, [role]), role)

    async def start_for(self, workflows: Collection[str], *, in_process: bool = False) -> None:
        """Locally, start only the roles that these workflows can reach. Other roles may need keys that are not set."""
        if in_process:
            refuse_over_http("--in-process")
        if is_over_http():
            return
        if all(name in self.mesh.workflows for name in workflows):
            self._roles = {role for name in workflows for role in reachable_roles(self.mesh, name)}
        roles = [role for role in self.mesh.roles if self._roles is None or role in self._roles]
        if in_process:
            await self._start_in_process(roles)
        elif is_local():
            await self.start(dict.fromkeys(roles, 1))

    async def start_orchestrator(self) -> None:
        if is_local():
            await self.start({})

    async def note_if_outdated(self, run_ids: Iterable[str]) -> None:
        """Tell a user who has just edited mesh.yaml that the edit does not reach these runs."""
        if is_over_http():
            return
        for run_id in await self.client.inspector.outdated_runs(list(run_ids), self.mesh):
            print_note(
                f"note: run {run_id} keeps the steps, timeouts and retries that it began with, and those in "
                f"{self.mesh_file} differ. To use them: rolemesh runs fork {run_id} --from STEP --current"
            )

    async def note_if_idle(self) -> None:
        """Tell the user if nothing is running that could do the work that was just stored."""
        if not (status := await self.status()):
            return
        if is_local() and not any(role.workers for role in status.roles.values()):
            print_note(
                "note: nothing is running. The work is stored, and goes on with `rolemesh up` or `rolemesh wait`"
            )
        elif not status.leader:
            print_note("note: no orchestrator is running. The work is stored, and goes on when one starts")

    async def _waits_of(self, runs: Iterable[AsyncRun], status: MeshStatus | None) -> dict[str, str]:
        """Describe the waits that the mesh's status does not show. Locally, also start any role that they lack."""
        unfinished = list(runs)
        chosen = unfinished[:_RUNS_LOOKED_AT]
        if later := unfinished[_RUNS_LOOKED_AT:]:  # The oldest runs may sleep for long, while another lacks a role.
            chosen.append(random.choice(later))
        waits = [wait for run in chosen for wait in await run.waits()]
        lacking = {wait.name for wait in waits if wait.name and wait.kind == "no_workers"} & {*self.role_names}
        if self._roles is not None and (added := lacking - self._roles):  # Only a handler knows what `ctx.run` needs.
            self._roles |= added
            if self._add_thread:
                for role in added:
                    self._add_thread(role)
            elif is_local():
                await self.start(dict.fromkeys(self._roles, 1))
        shown = (
            wait
            for wait in waits
            if wait.kind in ("sleep", "signal", "user", "quota")
            or (wait.kind, bool(wait.until)) == ("limit", True)
            or not status
        )
        return {f"{wait.kind} {wait.name}": _describe_wait(wait) for wait in shown}

    async def wait_with_notes(
        self,
        work: Awaitable[T],
        on_status: Callable[[MeshStatus | None], None] | None = None,
        runs: Callable[[], Iterable[AsyncRun]] = tuple,
    ) -> T:
        """Await the work. Whatever blocks it for more than a few seconds is reported once on stderr."""
        task = asyncio.ensure_future(work)
        since: dict[str, float] = {}
        reported: set[str] = set()
        waits: dict[str, str] = {}
        status = None
        interval = _HTTP_NOTES_SECONDS if is_over_http() else _WAITS_SECONDS
        waits_read_at = time.monotonic()
        try:
            while not (await asyncio.wait([task], timeout=0.1 if on_status else 0.5))[0]:
                if self.stack:
                    self.stack.check()
                try:
                    is_due = time.monotonic() - waits_read_at > interval
                    if is_due or not is_over_http():
                        status = await self.status()
                    if is_due:
                        waits = await self._waits_of(runs(), status)
                        waits_read_at = time.monotonic()
                except Unavailable as error:
                    blockers = {"store": (self.stack and self.stack.disk_full) or f"{error}. Trying again"}
                else:
                    blockers = _blockers(status, self._roles) | waits if status else waits
                    if on_status:
                        on_status(status)
                since = {key: since.get(key, time.monotonic()) for key in blockers}
                reported &= blockers.keys()
                for key in blockers.keys() - reported:
                    if time.monotonic() - since[key] > _REPORT_AFTER_SECONDS:
                        print_note(f"waiting: {blockers[key]}")
                        reported.add(key)
            return task.result()
        finally:
            task.cancel()


def _describe_wait(wait: RunWait) -> str:
    text = f"run {wait.run_id} waits for {wait.describe()}"
    if wait.kind == "user":
        text += f"\nAnswer with the thread's next message, or with `rolemesh approvals answer {wait.name} JSON`"
    return text


def _blockers(status: MeshStatus, roles: set[str] | None) -> dict[str, str]:
    """Describe what keeps runs from progressing. Each key stays the same while its cause lasts."""
    blockers = {} if status.leader else {"leader": "no orchestrator is running. Start one with `rolemesh orchestrator`"}
    if status.approvals:
        blockers["people"] = f"{count(status.approvals, 'request')} for a person. See `rolemesh approvals list`"
    for name, role in status.roles.items():
        if not role.backlog or (roles is not None and name not in roles):
            continue
        tasks = count(role.backlog, "task")
        if not role.workers:
            blockers[f"{name} idle"] = f"role {name} has {tasks} and no worker. Start one with `rolemesh worker {name}`"
        elif role.paused:
            blockers[f"{name} paused"] = f"role {name} has {tasks} and is paused. See `rolemesh roles resume {name}`"
        elif role.breaker == "open":
            blockers[f"{name} breaker"] = f"the breaker of role {name} holds {tasks}: {role.breaker_reason}"
    return blockers


async def newest(items: AsyncIterator[T], most: int | None, *, as_json: bool) -> list[T]:
    """Take the first `most` items. By default, a table takes TABLE_ROWS of them, and JSON takes all."""
    most = most or (None if as_json else TABLE_ROWS)
    taken: list[T] = []
    async for item in items:
        if len(taken) == most:
            print_note(f"note: only the newest {most} are shown. Ask for more with --limit")
            break
        taken.append(item)
    return taken
