"""A ticket is the small record by which the dispatcher orders a ready task without loading its run."""

from dataclasses import dataclass

from pydantic import TypeAdapter


@dataclass(frozen=True, slots=True)
class LimitNeed:
    """A limit need is what one attempt or call takes from one limit."""

    limit: str
    key: str = ""
    """The digest of the limit's key, if it has one."""
    tokens: int = 0

    @property
    def bucket(self) -> str:
        return f"{self.limit}:{self.key}"


@dataclass(slots=True)
class Ticket:
    """A ticket stands for a task in dispatch, from when the task is ready until its offer has ended."""

    task: str
    role: str
    rank: tuple[int, float, int]
    """The lowest rank goes first. It holds the reversed priority, the run's submission time and the task's number."""
    needs: tuple[LimitNeed, ...] = ()
    failures: int = 0
    """The task's earlier attempts. An open breaker probes with the task that has the fewest."""
    has_fallback: bool = False
    """Whether an `on_error` has another way to get the output if the task fails."""
    suspect: bool = False
    """Whether the task has been on several workers that died. It then runs in a child process."""
    alone: bool = False
    """Whether a worker died even with the task in a child process. No other task of its role then runs beside it."""
    cache_input: str | None = None
    """This is set if the step has `cache`. Dispatch reads only whether it is set, and looks up `cache_keys`."""
    cache_age: float = 0
    choices: tuple[str, ...] = ()
    """The roles that may do the task, until one is assigned."""
    offer: str | None = None
    choice_needs: tuple[tuple[LimitNeed, ...], ...] = ()
    """The limit needs of each role in `choices`."""
    since: float = 0
    """The time at which the ticket joined the queue."""
    throttled: bool = False
    """Whether the task was suspended by the limit of a model or tool, and now returns to repeat that call."""
    cache_keys: tuple[str, ...] = ()
    """The keys under which a result for the task may be cached. See `CacheInput.keys`."""
    starts_run: bool = False
    """Whether the task belongs to a submitted run in which no work had begun when the task became ready."""


TICKET = TypeAdapter(Ticket)
