"""This module works out every reason for which each role is held, from the store."""

import time
from collections import Counter
from collections.abc import Sequence

from rolemesh.client.views import RoleHold, RunWait, optional_datetime
from rolemesh_broker.store.client.store import ClientStore, MeshCounts, RoleCounts
from rolemesh_broker.store.tenants import DEFAULTS
from rolemesh_protocol import ids, tenants
from rolemesh_protocol.dispatch.tickets import Ticket
from rolemesh_protocol.messages.wait_reasons import WaitReason

_TICKETS_READ = 200
"""A role's own limits and its tenants' concurrency are found from a sample of about this many tickets."""
_WAITS_OF_CALLS = ("limit", "quota", "budget")
_TENANTS_NAMED = 5
_DISPATCH_SECONDS = 1
"""A ticket that is younger than this may only be waiting for the leader's next batch."""


async def read_holds(store: ClientStore, mesh: MeshCounts, waits: Sequence[RunWait]) -> dict[str, tuple[RoleHold, ...]]:
    """Return the holds of each role. Unlike a run's wait, they include the reasons that another one hides.

    `waits` are those of the oldest runs. Only they show a call that waits for a limit on its worker.
    """
    backpressure = await store.waits.backpressure()
    holds = {}
    for name, role in mesh.roles.items():
        reasons = [] if mesh.leader else [WaitReason(kind="orchestrator", message="an orchestrator: none is running")]
        reasons += _of_role(name, role)
        if role.tickets > role.running:
            reasons += await _of_tickets(store, mesh, name, is_held=bool(reasons or backpressure))
        if backpressure:
            reasons.append(WaitReason(kind="memory", message=backpressure))
        groups = sorted(role.backoffs, key=lambda group: group.reason.message)
        found = [*map(_hold, reasons), *(_hold(group.reason, group.tasks) for group in groups)]
        for wait in waits:
            if wait.role == name and wait.kind in _WAITS_OF_CALLS and all(hold.name != wait.name for hold in found):
                found.append(RoleHold(wait.kind, wait.message, wait.name, wait.until, None))
        holds[name] = tuple(found)
    return holds


def _hold(reason: WaitReason, tasks: int | None = None) -> RoleHold:
    return RoleHold(reason.kind, reason.message, reason.name, optional_datetime(reason.until), tasks)


def _of_role(name: str, role: RoleCounts) -> list[WaitReason]:
    reasons = []
    if role.paused:
        reasons.append(WaitReason(kind="paused", name=name, message="someone to resume it: it is paused"))
    if not role.workers:
        reasons.append(WaitReason(kind="no_workers", name=name, message="a worker: none is running"))
    elif role.tickets > role.running >= sum(worker.capacity for worker in role.workers):
        reasons.append(WaitReason(kind="busy_workers", name=name, message="a free slot: all are in use"))
    if role.breaker and role.breaker.holding:
        message = f"its breaker to close, which opened because {role.breaker.reason}"
        reasons.append(WaitReason(kind="breaker", name=name, message=message))
    return reasons


async def _of_tickets(store: ClientStore, mesh: MeshCounts, name: str, *, is_held: bool) -> list[WaitReason]:
    """Return what holds the tickets that have no offer. `is_held` says that the whole role is held anyway."""
    limits = mesh.catalogue.limits if mesh.catalogue else {}
    waiting = [ticket for ticket in await store.waits.tickets(name, _TICKETS_READ) if not ticket.offer]
    needs = list({need for ticket in waiting for need in ticket.needs if need.limit in limits})
    refusals = dict(zip(needs, await store.waits.refusals([[need] for need in needs], limits), strict=True))
    by_message = {reason.message: reason for reason in refusals.values() if reason}
    reasons = [by_message[message] for message in sorted(by_message)]
    if is_held:
        return reasons
    due = time.time() - _DISPATCH_SECONDS
    unexplained = [each for each in waiting if each.since < due and not any(map(refusals.get, each.needs))]
    return reasons + await _of_tenants(store, mesh, mesh.roles[name], unexplained)


async def _of_tenants(
    store: ClientStore, mesh: MeshCounts, role: RoleCounts, tickets: Sequence[Ticket]
) -> list[WaitReason]:
    """Return the tenants whose concurrency holds these tickets, which nothing else holds.

    An offer that is still on its way to a worker uses concurrency too, and each free slot may have one.
    """
    runs = {prefix: ids.run_of(ticket.task) for ticket in tickets if (prefix := tenants.prefix_of(ticket.task))}
    if not runs:
        return []
    workers = [worker.id for each in mesh.roles.values() for worker in each.workers]
    running = Counter(map(tenants.prefix_of, await store.waits.claimed_offers(workers)))
    free_slots = sum(worker.capacity for worker in role.workers) - role.running
    busiest = sorted(runs, key=lambda prefix: (-running[prefix], prefix))[:_TENANTS_NAMED]
    heads = await store.heads([runs[prefix] for prefix in sorted(busiest)])
    reasons = []
    for tenant in (head.tenant for head in heads if head and head.tenant):
        stored = await store.tenant_settings(tenant)
        most = (stored[DEFAULTS] | stored[tenant]).get("concurrency")
        if most and running[tenants.prefix(tenant)] + free_slots >= most:
            message = f"tenant {tenant}, whose concurrency of {most:,.0f} is in use"
            reasons.append(WaitReason(kind="tenant", name=tenant, message=message))
    return reasons
