"""These sections of mesh.yaml define limits, their use by roles, models and tools, and budgets."""

from typing import Annotated, Literal

from pydantic import Field

from rolemesh_protocol.duration import Duration
from rolemesh_protocol.mesh.model.base import Count, Name, Section

TokenCounting = Literal["usage", "openai", "azure", "anthropic", "bedrock"]
"""A provider's rule for what a call takes from the tokens of a minute."""


class Limit(Section):
    """A limit caps the rate, daily or monthly amount, or concurrency of work across all workers."""

    requests_per_minute: Annotated[float, Field(gt=0, le=10**12)] | None = None
    """The sustained rate of attempts and calls."""
    tokens_per_minute: Count | None = None
    """The sustained rate of tokens."""
    input_tokens_per_minute: Count | None = None
    """The sustained rate of the input tokens of model calls."""
    output_tokens_per_minute: Count | None = None
    """The sustained rate of the output tokens of model calls."""
    burst: Annotated[Duration, Field(le=60)] = 1
    """How much of the rates may be used at once after a pause, as a length of time."""
    reserve: Literal["most", "expected"] = "most"
    """What a running model call holds of a minute's tokens. With `expected`, long replies can pass the limit."""
    requests_per_day: Count | None = None
    """Attempts and calls in one UTC day."""
    tokens_per_day: Count | None = None
    """Tokens in one UTC day."""
    usd_per_day: Annotated[float, Field(gt=0)] | None = None
    """Cost in one UTC day."""
    usd_per_month: Annotated[float, Field(gt=0)] | None = None
    """Cost in one UTC month."""
    concurrency: Count | None = None
    """The most attempts and calls at once. A limit of one is a lock."""


CAPS = tuple(key for key in Limit.model_fields if key not in ("burst", "reserve"))
"""The keys of a limit that cap something."""

MONEY_CAPS = ("usd_per_day", "usd_per_month")


class LimitUse(Section):
    """This says how a limit is used. Expressions see `tenant`, and the task's `input` or a tool's `args`."""

    name: Name
    """An entry of `limits`."""
    key: str | None = None
    """An expression. Each distinct value gets the whole limit to itself."""
    tokens: Annotated[int, Field(ge=0)] | str = 0
    """The tokens to reserve for an attempt, as a number or an expression. The reported usage then replaces them."""


class LimitedSection(Section):
    """This is the base class of the sections that can name limits: roles, models and tools."""

    limits: tuple[Name | LimitUse, ...] = ()
    """The limits that each attempt or call takes. It takes all of them at once, or waits."""

    @property
    def limit_uses(self) -> list[LimitUse]:
        return [LimitUse(name=use) if isinstance(use, str) else use for use in self.limits]


class Budget(Section):
    """A budget is the most that a run and its child runs may use."""

    tokens: Count | None = None
    """Input and output tokens together."""
    usd: Annotated[float, Field(gt=0, le=10**9)] | None = None
    """US dollars. Every model that the run calls needs a known price."""
