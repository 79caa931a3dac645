"""How many runs `run --inputs` keeps in flight: enough to fill the workers, and too few to expire in a queue."""

from collections import Counter

from rolemesh.client.views import MeshStatus
from rolemesh_protocol.mesh.graph import reachable_roles
from rolemesh_protocol.mesh.model import Mesh, Step

_FEWEST_UNTIMED, _MOST = 256, 2000


def _reachable(mesh: Mesh, workflow: str) -> list[str]:
    names = [workflow]
    for name in names:
        names += {step.workflow for step in mesh.workflows[name].steps.values() if step.workflow} - set(names)
    return names


class InFlightWindow:
    def __init__(self, mesh: Mesh, workflow: str, fixed: int | None) -> None:
        self._mesh, self._fixed = mesh, fixed
        workflows = [mesh.workflows[name] for name in _reachable(mesh, workflow)]
        steps: list[Step] = [step for each in workflows for step in each.steps.values()]
        self._uses = Counter(dict.fromkeys(reachable_roles(mesh, workflow), 0))
        self._uses.update(role for step in steps for role in step.roles[:1])
        self._needed = {step.role for step in steps if isinstance(step.role, str)}
        limits = [mesh.limits[use.name] for role in self._uses for use in mesh.roles[role].limit_uses]
        self._unpredictable = (
            any(step.for_each is not None or step.vote or step.debate or step.plan for step in steps)
            or any(limit.tokens_per_minute for limit in limits)
            or any(each.limits for each in (*mesh.models.values(), *mesh.tools.values()))
        )
        """What a run costs depends on its data, so the window grows only by one for each run that ends."""
        self._ended = 0
        clocks = [each.deadline for each in workflows]
        clocks += [step.queue_timeout for step in steps] + [mesh.roles[role].queue_timeout for role in self._uses]
        self._clock = min(filter(None, clocks), default=None)
        self.size = fixed or (_FEWEST_UNTIMED if self._clock is None else 0)

    def update(self, status: MeshStatus, in_flight: int, ended: int, oldest: float) -> None:
        """`ended` counts the runs ended so far. `oldest` is the age in seconds of the oldest run in flight."""
        if self._fixed:
            return
        newly_ended, self._ended = ended - self._ended, ended
        roles = [status.roles.get(name) for name in self._uses]
        needed = [status.roles.get(name) for name in self._needed]
        if self._clock is None:
            self.size = min(_MOST, max(_FEWEST_UNTIMED, 2 * sum(role.capacity for role in roles if role)))
        elif not status.leader or not all(role and role.workers and not role.paused for role in needed):
            self.size = 0
        elif any(role and role.backlog for role in roles) and oldest > self._clock / 4:
            self.size = max(1, min(self.size, in_flight) * 3 // 4)
        else:
            grown = self.size + newly_ended if self._unpredictable else 2 * self.size
            self.size = max(1, min(grown, self._without_queueing(status, self._clock)))

    def _without_queueing(self, status: MeshStatus, clock: float) -> int:
        """The most runs that no role's slots, and no limit, would hold back for long."""
        most: list[float] = [_MOST]
        shared: Counter[str] = Counter()
        for name, uses in (+self._uses).items():
            most.append(status.roles[name].capacity / uses if name in self._needed else _MOST)
            shared.update({use.name: uses for use in self._mesh.roles[name].limit_uses})
        for name, uses in shared.items():
            limit = self._mesh.limits[name]
            if limit.concurrency:
                most.append(limit.concurrency / uses)
            if limit.requests_per_minute:
                most.append(limit.requests_per_minute / 60 * clock / 4 / uses)
        return int(min(most))

    def missing(self, status: MeshStatus) -> list[str]:
        """The roles for want of which nothing is being submitted."""
        roles = ((name, status.roles.get(name)) for name in self._needed if self.size == 0)
        return [name for name, role in roles if not role or not role.workers or role.paused]
