"""This module keeps the circuit breakers of all roles, and saves their states for the next leader."""

from collections.abc import Mapping

import structlog

from rolemesh_broker.store.leader.commit import Commit
from rolemesh_orchestrator.service.dispatch.breaker import CircuitBreaker
from rolemesh_protocol.mesh.model import Role
from rolemesh_protocol.runs.records import BreakerState

log = structlog.get_logger()


class RoleBreakers:
    """This class holds a circuit breaker for each role that has one, starting from the stored states."""

    def __init__(self, roles: Mapping[str, Role], stored: Mapping[str, BreakerState]) -> None:
        self.by_role = {
            name: CircuitBreaker(role.breaker, stored.get(name)) for name, role in roles.items() if role.breaker
        }
        self._stored = stored

    def held_roles(self, now: float) -> frozenset[str]:
        return frozenset(role for role, breaker in self.by_role.items() if breaker.holds_through_outage(now))

    def save(self, commit: Commit) -> None:
        states = {role: breaker.state for role, breaker in self.by_role.items() if breaker.state}
        for role in states.keys() | self._stored.keys():
            if (state := states.get(role)) != self._stored.get(role):
                commit.set_breaker(role, state)
                if state is None:
                    log.info("breaker closed", role=role)
                else:
                    event = "breaker opened" if state.holding else "breaker stopped holding"
                    log.warning(event, role=role, reason=state.reason)
        self._stored = states
