"""What a handler may know about the attempt that it is running, and the calls that it may make."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeVar, overload
from uuid import UUID

import structlog
from structlog.typing import FilteringBoundLogger

from rolemesh_protocol import jsonvalue
from rolemesh_protocol.cache_keys import RunAttribute
from rolemesh_protocol.errors import CallFailed, Code
from rolemesh_protocol.ids import trace_of
from rolemesh_protocol.messages.envelope import Envelope

if TYPE_CHECKING:
    from rolemesh_agents.memory.access import Memory
    from rolemesh_agents.roles.attempt import Calls
    from rolemesh_agents.roles.team import Blackboard, Revision

T = TypeVar("T")

_log: FilteringBoundLogger = structlog.get_logger()


def log_fields(request: Envelope) -> dict[str, Any]:
    """What every log line of an attempt carries."""
    return {
        "trace_id": trace_of(request.traceparent),
        "run_id": request.run_id,
        "task_id": request.task_id,
        "step": request.step,
        "role": request.receiver,
        "attempt": request.attempt,
    }


class Context:
    """Passed to a handler that has a parameter of this type, or one named `ctx`."""

    def __init__(self, request: Envelope) -> None:
        self._request = request
        self._key = request.idempotency_key or request.task_id
        self._calls: Calls | None = None
        self.cancelled = False
        """True once the attempt should stop. A sync handler cannot be interrupted, so a long one looks here."""
        self.reads: set[RunAttribute] = set()
        """What has been read of the run. A cached result goes only to runs with the same values."""

    @classmethod
    def for_tool(cls, request: Envelope, call: str, reads: set[RunAttribute] | None = None) -> Self:
        """It has an idempotency key for that one call, and can make no calls of its own."""
        ctx = cls(request)
        ctx._key = jsonvalue.fingerprint([ctx._key, call])
        ctx.reads = ctx.reads if reads is None else reads
        return ctx

    @property
    def thread(self) -> str | None:
        self.reads.add("thread")
        return self._request.thread

    @property
    def run_id(self) -> str:
        return self._request.run_id

    @property
    def task_id(self) -> str:
        return self._request.task_id

    @property
    def step(self) -> str:
        return self._request.step

    @property
    def attempt(self) -> int:
        """Counts from 1."""
        return self._request.attempt

    @property
    def idempotency_key(self) -> str:
        """The same for every attempt at this task, and different for every other task."""
        return self._key

    @property
    def deadline(self) -> datetime | None:
        """When the run must have ended."""
        deadline = self._request.deadline
        return None if deadline is None else datetime.fromtimestamp(deadline, UTC)

    @property
    def metadata(self) -> dict[str, Any]:
        """What the submitter attached to the run."""
        self.reads.add("metadata")
        return self._request.metadata or {}

    @property
    def log(self) -> FilteringBoundLogger:
        """A structlog logger whose lines name the trace, run, step, role and attempt."""
        return _log.bind(**log_fields(self._request))

    # Calls. Each is journalled: a later attempt gets the same answer without paying or acting again.

    @property
    def calls(self) -> "Calls":
        if self._calls is None:
            raise CallFailed(
                Code.NOT_PERMITTED, "only a role's handler can make calls through ctx, not a tool or guard"
            )
        return self._calls

    @calls.setter
    def calls(self, calls: "Calls") -> None:
        self._calls = calls

    async def tool(self, name: str, /, **arguments: Any) -> Any:
        """Call one of the role's tools, and get its result as JSON."""
        return await self.calls.at_home(self.calls.tool(name, arguments))

    @overload
    async def ask(self, model: str, message: Any, *, system: str = "", tools: Sequence[str] = ()) -> str: ...

    @overload
    async def ask(
        self, model: str, message: Any, *, output: type[T], system: str = "", tools: Sequence[str] = ()
    ) -> T: ...

    @overload
    async def ask(
        self, model: str, message: Any, *, output: Any, system: str = "", tools: Sequence[str] = ()
    ) -> Any: ...

    async def ask(
        self, model: str, message: Any, *, output: Any = None, system: str = "", tools: Sequence[str] = ()
    ) -> Any:
        """Ask a model. `output` is a type or a JSON Schema, and `tools` are those of the role's that it may call."""
        return await self.calls.at_home(self.calls.ask(model, message, output, system, tools))

    async def delegate(self, role: str, input: Any = None) -> Any:
        """Have one of the role's delegates do a task, and get its output. Waiting for it holds no worker."""
        return await self.calls.at_home(self.calls.delegate(role, input))

    async def checkpoint(self, name: str, function: Callable[[], Any]) -> Any:
        """Call the function once for all attempts, and get what it returns as JSON."""
        return await self.calls.at_home(self.calls.checkpoint(name, function))

    async def hand_over(self, reason: str) -> NoReturn:
        """Stop the run and let a person answer it, and the later runs of its thread."""
        await self.calls.at_home(self.calls.session.hand_over(str(reason)))

    @property
    def pinned(self) -> tuple[Any, ...]:
        """The run's constraints, word for word."""
        return self.calls.session.team.briefing.pinned

    @property
    def board(self) -> "Blackboard":
        return self.calls.session.team.board

    @property
    def memory(self) -> "Memory":
        """The thread's earlier turns, and long-term memory."""
        return self.calls.memory

    @property
    def revision(self) -> "Revision | None":
        """The draft and the findings, when a reviewer has sent the output back."""
        return self.calls.session.team.revision

    def emit(self, name: str, payload: Any = None) -> None:
        """Announce an event, once, when the task succeeds. It starts the workflows that it triggers."""
        self.calls.session.team.emit(name, payload)

    def now(self) -> datetime:
        """The time, in UTC, at which the first attempt got here."""
        return self.calls.now()

    def uuid(self) -> UUID:
        """A new id each time, and the same ones in each attempt."""
        return self.calls.uuid()
