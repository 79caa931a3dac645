"""What the leader reads from the store for its gauges, in one round trip."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from rolemesh_broker.store.connection import Connection
from rolemesh_broker.store.leader.inbox import entry_time
from rolemesh_protocol.dispatch.tickets import LimitNeed
from rolemesh_protocol.runs.records import RunStatus

_UNFINISHED = [status for status in RunStatus if not status.ended]
_BUCKET = ("slots", "seconds", "day", "day_requests", "day_tokens", "day_usd")


@dataclass(frozen=True, slots=True)
class StoreTotals:
    inbox: int
    inbox_lag: float
    approvals: int
    oldest_approval: float
    """In seconds, like the lag."""
    runs: dict[RunStatus, int]
    letters: dict[str, int]
    """By role. Under "" are those that have none of the roles asked for."""
    limits: dict[str, dict[str, float]]
    """What is used of each limit without a key, by the name of the cap."""

    @classmethod
    def read(cls, connection: Connection, roles: Collection[str], limits: Collection[str], now: float) -> Self:
        keys = connection.keys
        approvals, oldest, all_letters, *rest = connection.read(
            ("ZCARD", keys.approvals),
            ("ZRANGE", keys.approvals, 0, 0, "WITHSCORES"),
            ("HLEN", keys.letters),
            *(("ZCARD", keys.runs_in + status) for status in _UNFINISHED),
            *(("ZCARD", keys.dead_letters_of_role + role) for role in roles),
            *(("XLEN", stream) for stream in keys.inbox_streams),
            *(("XRANGE", stream, "-", "+", "COUNT", 1) for stream in keys.inbox_streams),
            *(("HMGET", keys.limit + LimitNeed(limit).bucket, *_BUCKET) for limit in limits),
        )
        answers = iter(rest)
        runs, letters = {status: next(answers) for status in _UNFINISHED}, {role: next(answers) for role in roles}
        inbox = sum(next(answers) for _ in keys.inbox_streams)
        firsts = [position for _ in keys.inbox_streams for position, _ in next(answers)]
        return cls(
            inbox,
            max([0, *(now - entry_time(position) for position in firsts)]),
            approvals,
            max(0, now - float(oldest[1])) if oldest else 0,
            runs,
            letters | {"": max(0, all_letters - sum(letters.values()))},
            {limit: _used(next(answers), now) for limit in limits},
        )


def _used(bucket: list[bytes | None], now: float) -> dict[str, float]:
    slots, seconds, day, *spent = bucket
    recent = (pair.split(b"=") for pair in (seconds or b"").split())
    today = float(day or 0) == now // 86400
    daily = zip(("requests_per_day", "tokens_per_day", "usd_per_day"), spent, strict=True)
    return {
        "concurrency": float(slots or 0),
        "tokens_per_minute": sum(float(tokens) for at, tokens in recent if float(at) > now - 60),
        **{cap: float(amount or 0) if today else 0 for cap, amount in daily},
    }
