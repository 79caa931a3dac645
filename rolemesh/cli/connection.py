"""A command's connection to its mesh: the store that the environment names, or else the local stack."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

from rolemesh.cli.output import TABLE_ROWS, count, print_note
from rolemesh.client.asynchronous import AsyncClient
from rolemesh.client.views import MeshStatus
from rolemesh.local import Stack, attach
from rolemesh_broker.process.mesh_file import for_client, read_mesh
from rolemesh_protocol.errors import NotFound, Unavailable
from rolemesh_protocol.mesh.definition import Definition
from rolemesh_protocol.mesh.graph import reachable_roles, with_child_workflows
from rolemesh_protocol.mesh.model import Mesh
from rolemesh_protocol.wording import listing, suggestion

T = TypeVar("T")

_WORRY_SECONDS = 3


def is_local() -> bool:
    return not os.environ.get("ROLEMESH_REDIS_URL")


def require(kind: str, name: str, known: Mapping[str, object]) -> None:
    if name not in known:
        advice = suggestion(name, known) or f"It has: {listing(known) or 'none'}"
        raise NotFound(f"the mesh has no {kind} {name!r}. {advice}")


class MeshConnection:
    def __init__(self, mesh_file: Path, mesh: Mesh | None = None) -> None:
        self.mesh_file = mesh_file
        self.mesh = mesh or read_mesh(mesh_file, for_client).mesh
        self.client: AsyncClient
        self.stack: Stack | None = None
        self._attached = ExitStack()
        self._roles: set[str] | None = None
        """Those that the command waits on, if that is known."""

    def do(self, work: Callable[["MeshConnection"], Awaitable[T]]) -> T:
        """Locally this starts just the store. `work` may ask for more."""

        async def connected() -> T:
            async with AsyncClient(self.mesh.name, self.stack.url if self.stack else None) as self.client:
                return await work(self)

        with self._attached:
            if is_local():
                self.stack = self._attached.enter_context(attach(self.mesh_file))
            return asyncio.run(connected())

    async def start(self, workers: Mapping[str, int], *, embedded: bool = True, metrics: bool = False) -> None:
        """Have the local stack run the orchestrator and these workers, and wait until they are all there."""
        wanted = attach(self.mesh_file, orchestrator=True, workers=workers, embedded=embedded, metrics=metrics)
        self.stack = stack = self._attached.enter_context(wanted)
        if stack.stale:
            print_note(
                f"note: {self.mesh_file} has changed since the running mesh started. Restart it to use the change"
            )
        complain_at = time.monotonic() + 15
        while True:
            stack.check()
            status, pids = await self.client.status(list(workers)), set(stack.pids().values())
            missing = [role for role, number in workers.items() if len(pids & {*status.roles[role].pids}) < number]
            if status.leader and not missing:
                return
            if time.monotonic() > complain_at:
                print_note(f"still starting: {', '.join(missing) or 'the orchestrator'}. See .rolemesh/logs")
                complain_at += 30
            await asyncio.sleep(0.02)

    async def start_for(self, workflows: Collection[str]) -> None:
        """Locally, start the roles that these workflows can reach. Those of others may need keys that are not set."""
        if all(name in self.mesh.workflows for name in workflows):
            self._roles = {role for name in workflows for role in reachable_roles(self.mesh, name)}
        if is_local():
            await self.start({role: 1 for role in self.mesh.roles if self._roles is None or role in self._roles})

    async def start_orchestrator(self) -> None:
        if is_local():
            await self.start({})

    async def note_if_outdated(self, run_ids: Iterable[str]) -> None:
        """Someone who has just mended mesh.yaml would expect the change to reach these runs."""
        today, desk = Definition.of(self.mesh), self.client._desk
        heads = filter(None, await desk.heads(list(run_ids)))
        for (digest, workflow), head in {(head.definition, head.workflow): head for head in heads}.items():
            if not (digest and workflow in today.workflows and (stored := await desk.definition(digest))):
                continue
            then = Definition.decode(stored)
            flows, roles = with_child_workflows(self.mesh, workflow), reachable_roles(self.mesh, workflow)
            if any(then.workflows.get(name) != today.workflows[name] for name in flows) or any(
                then.roles.get(name) != today.roles[name] for name in roles
            ):
                print_note(
                    f"note: run {head.id} keeps the steps, timeouts and retries that it began with, and those in "
                    f"{self.mesh_file} differ. To use them: rolemesh runs fork {head.id} --from STEP --current"
                )

    async def note_if_idle(self) -> None:
        """Say so if work that was just accepted will not move."""
        status = await self.client.status()
        if is_local() and not any(role.workers for role in status.roles.values()):
            print_note(
                "note: nothing is running. The work is stored, and goes on with `rolemesh up` or `rolemesh wait`"
            )
        elif not status.leader:
            print_note("note: no orchestrator is running. The work is stored, and goes on when one starts")

    async def watched(self, work: Awaitable[T], on_status: Callable[[MeshStatus], None] | None = None) -> T:
        """Await the work, saying plainly whatever holds it up."""
        task, since, said = asyncio.ensure_future(work), dict[str, float](), set[str]()
        try:
            while not (await asyncio.wait([task], timeout=0.1 if on_status else 0.5))[0]:
                if self.stack:
                    self.stack.check()
                try:
                    status = await self.client.status()
                except Unavailable as error:
                    worries = {"store": (self.stack and self.stack.disk_full) or f"{error}. Trying again"}
                else:
                    worries = _worries(status, self._roles)
                    if on_status:
                        on_status(status)
                since = {key: since.get(key, time.monotonic()) for key in worries}
                said &= worries.keys()
                for key in worries.keys() - said:
                    if time.monotonic() - since[key] > _WORRY_SECONDS:
                        print_note(f"waiting: {worries[key]}")
                        said.add(key)
            return task.result()
        finally:
            task.cancel()


def _worries(status: MeshStatus, roles: set[str] | None) -> dict[str, str]:
    worries = {} if status.leader else {"": "no orchestrator is running. Start one with `rolemesh orchestrator`"}
    if status.approvals:
        worries["people"] = f"{count(status.approvals, 'request')} for a person. See `rolemesh approvals list`"
    for name, role in status.roles.items():
        if roles is not None and name not in roles:
            continue
        tasks = count(role.backlog, "task")
        if role.backlog and not role.workers:
            worries[f"{name} workers"] = (
                f"role {name} has {tasks} and no worker. Start one with `rolemesh worker {name}`"
            )
        elif role.backlog and role.paused:
            worries[f"{name} paused"] = f"role {name} has {tasks} and is paused. See `rolemesh roles resume {name}`"
        elif role.backlog and role.breaker == "open":
            worries[f"{name} breaker"] = f"the breaker of role {name} holds {tasks}: {role.breaker_reason}"
    return worries


async def newest(items: AsyncIterator[T], most: int | None, *, as_json: bool) -> list[T]:
    most, taken = most or (None if as_json else TABLE_ROWS), list[T]()
    async for item in items:
        if len(taken) == most:
            print_note(f"note: only the newest {most} are shown. Ask for more with --limit")
            break
        taken.append(item)
    return taken
