"""A worker's side of the store.

A worker's registration is the lease on all of its tasks. Only the leader ends it, and an answer lands only while
its lease stands.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from rolemesh_broker.store.connection import Connection
from rolemesh_broker.store.keys import VALUE
from rolemesh_protocol.messages.envelope import Envelope
from rolemesh_protocol.messages.result import Usage
from rolemesh_protocol.runs.records import RoleContract, WorkerInfo


@dataclass(frozen=True, slots=True)
class OfferReport:
    """An event about an offer, news that its work has stopped, or both. With no offer, just an event."""

    offer: str
    kind: str = ""
    body: bytes = b""
    stopped: bool = True
    usage: Usage | None = None


@dataclass(frozen=True, slots=True)
class ExchangeResult:
    now: float
    crew: int
    stops: list[str]
    claims: list[bool | bytes]
    """For each claim: whether it was granted, or the payload of a granted one that came by reference."""
    unwanted: list[str]
    """Offers of runs that were cancelled while no orchestrator leads."""


class Leases:
    def __init__(self, connection: Connection, seconds: float, contract: RoleContract) -> None:
        self._connection = connection
        self._milliseconds = round(seconds * 1000)
        self._contract = contract.model_dump_json()
        self._told: WorkerInfo | None = None

    def exchange(
        self,
        worker: WorkerInfo,
        reports: Sequence[OfferReport] = (),
        claims: Sequence[Envelope] = (),
        *,
        leave: bool = False,
    ) -> ExchangeResult | None:
        """None means that the leader gave this worker up: it must drop its tasks and join under a new id."""
        joining = self._told is None or self._told.id != worker.id
        mode: Literal["join", "stay", "leave"] = "leave" if leave else "join" if joining else "stay"
        info = "" if worker is self._told else worker.model_dump_json()
        args: list[Any] = [worker.id, worker.role, self._milliseconds, mode, info]
        args += (self._contract if joining else "", len(reports))
        for report in reports:
            usage = report.usage
            tokens, usd = (usage.tokens or "", usage.usd or "") if usage else ("", "")
            args += (report.offer, report.kind, report.body, int(report.stopped), tokens, usd)
        for request in claims:
            args += (
                request.msg_id,
                request.run_id,
                VALUE + request.payload_ref if request.payload_ref else "",
                repr(float(request.timestamp)),
            )
        answer = self._connection.call("worker/exchange", *args)
        if answer is None:
            return None
        self._told = worker
        now, crew, stops, granted, unwanted = answer
        return ExchangeResult(
            now / 1000,
            crew,
            [offer.decode() for offer in stops],
            [claim if isinstance(claim, bytes) else bool(claim) for claim in granted],
            [offer.decode() for offer in unwanted],
        )
