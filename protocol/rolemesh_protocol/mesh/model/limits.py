"""Limits and budgets."""

from typing import Annotated

from pydantic import Field

from rolemesh_protocol.duration import Duration
from rolemesh_protocol.mesh.model.base import Count, Name, Section


class Limit(Section):
    """A cap that holds across all workers."""

    requests_per_minute: Annotated[float, Field(gt=0, le=10**12)] | None = None
    """The sustained rate of attempts and calls."""
    tokens_per_minute: Count | None = None
    """The sustained rate of tokens."""
    burst: Annotated[Duration, Field(le=60)] = 1
    """How much of the rates may be used at once after a pause, as a length of time."""
    requests_per_day: Count | None = None
    """Attempts and calls in one UTC day."""
    tokens_per_day: Count | None = None
    """Tokens in one UTC day."""
    usd_per_day: Annotated[float, Field(gt=0)] | None = None
    """Cost in one UTC day."""
    concurrency: Count | None = None
    """Attempts and calls at once. A lock is a limit of one."""


class LimitUse(Section):
    """A use of a limit. Its expressions see a role's or model's task `input`, or a tool's `args`."""

    name: Name
    """An entry of `limits`."""
    key: str | None = None
    """An expression. Each distinct value gets the whole limit to itself."""
    tokens: Annotated[int, Field(ge=0)] | str = 0
    """Tokens to reserve for an attempt: a number or an expression. Settled on the reported usage."""


class LimitedSection(Section):
    limits: tuple[Name | LimitUse, ...] = ()
    """The limits that each attempt or call takes, all or none."""

    @property
    def limit_uses(self) -> list[LimitUse]:
        return [LimitUse(name=use) if isinstance(use, str) else use for use in self.limits]


class Budget(Section):
    """The most that a run and its children may use."""

    tokens: Count | None = None
    """Input and output tokens together."""
    usd: Annotated[float, Field(gt=0, le=10**9)] | None = None
    """Money. Every model that the run calls needs a known price."""
