"""A task's place in line, as dispatch and the store's limits see it."""

from dataclasses import dataclass

from pydantic import TypeAdapter


@dataclass(frozen=True, slots=True)
class LimitNeed:
    """What one attempt takes from one limit."""

    limit: str
    key: str = ""
    """The digest of the limit's key, if it has one."""
    tokens: int = 0

    @property
    def bucket(self) -> str:
        return f"{self.limit}:{self.key}"


@dataclass(slots=True)
class Ticket:
    """Exists from when a task is ready until its offer has ended."""

    task: str
    role: str
    rank: tuple[int, float, int]
    """Lowest goes first: priority reversed, the run's age, the task's number."""
    needs: tuple[LimitNeed, ...] = ()
    failures: int = 0
    has_fallback: bool = False
    """If its task fails, an `on_error` has another way to get the output."""
    suspect: bool = False
    """It has been on several workers that died, so it runs in a child process."""
    alone: bool = False
    """Even that did not protect the worker, so nothing else of its role runs beside it."""
    cache_input: str | None = None
    cache_age: float = 0
    choices: tuple[str, ...] = ()
    """The roles that may do the task, until one is assigned."""
    offer: str | None = None
    choice_needs: tuple[tuple[LimitNeed, ...], ...] = ()
    """What each of `choices` would take."""
    since: float = 0
    """When it got in line."""
    throttled: bool = False
    """Its task has stepped aside for the limit of a model or tool, and is coming back to ask again."""
    cache_keys: tuple[str, ...] = ()
    """Where a cached result for it may be: see CacheInput.keys."""


TICKET = TypeAdapter(Ticket)
