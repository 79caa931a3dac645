"""This module holds what the middleware knows of one attempt. The middleware itself is shared by all attempts."""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeVar
from uuid import UUID

from rolemesh_agents.integrations.calls import AgentCalls
from rolemesh_agents.integrations.current import CURRENT_CALLS
from rolemesh_protocol.errors import CallFailed, Code

T = TypeVar("T")


@dataclass
class Attempt:
    """This is LangChain's part of one attempt. A namespace is LangGraph's address of one run of a node."""

    calls: AgentCalls
    writes: dict[str, asyncio.Future[Any]] = field(default_factory=dict)
    """The calls that are writes, or in which a subagent has written, by a digest of the call."""
    written_in: dict[str, str] = field(default_factory=dict)
    """The name of a write that has started in each namespace."""
    started: set[str] = field(default_factory=set)
    """The namespaces of the nodes that have started."""
    retried: dict[str, str] = field(default_factory=dict)
    """The namespaces of the nodes that LangGraph has started again after a write, with that write's name."""
    unverified: dict[UUID, int] = field(default_factory=dict)
    """The running calls of models that may have a client of the mesh, with the count of model calls at their start."""
    has_used_mesh: bool = False
    """Whether the middleware or RolemeshChatModel has run."""
    bypass: CallFailed | None = None
    """The first call that bypassed the mesh while the handler might still have been using LangChain on its own."""

    @property
    def is_on_mesh(self) -> bool:
        """Whether LangChain's calls are meant to go through the mesh."""
        calls = self.calls
        return self.has_used_mesh or calls.has_http_client or bool(calls.role.agent or calls.role.agent_tools)

    def end_with(self, failure: CallFailed) -> NoReturn:
        """End the attempt from code that cannot wait, whatever the graph does with the exception."""
        self.calls.fail_soon(failure)
        raise failure

    async def refuse(self, what: str, advice: str) -> NoReturn:
        await self.calls.fail(refusal(what, advice))


def refusal(what: str, advice: str) -> CallFailed:
    return CallFailed(Code.MISCONFIGURED, f"{what} cannot go through the mesh. {advice}")


def find_attempt() -> Attempt | None:
    find_calls = CURRENT_CALLS.get()
    if find_calls is None:
        return None
    calls = find_calls()
    attempt: Attempt = calls.adapter_state.get(Attempt) or calls.adapter_state.setdefault(Attempt, Attempt(calls))
    return attempt


def current_attempt() -> Attempt:
    """Return the attempt, for a part of the integration that makes a call. From now on, no call may bypass the mesh."""
    if attempt := find_attempt():
        attempt.has_used_mesh = True
        if attempt.bypass:
            attempt.end_with(attempt.bypass)
        return attempt
    message = (
        "RolemeshMiddleware and RolemeshChatModel work only while a role does a task. In a test, use "
        "rolemesh.testing.Harness. A thread that a handler starts needs the handler's context: use asyncio.to_thread"
    )
    raise CallFailed(Code.NOT_PERMITTED, message)


def run_blocking(call: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Make a call for LangChain's sync methods, which run in a thread that has no event loop."""
    attempt = current_attempt()
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        advice = "It would block the worker: use `ainvoke` or `astream`"
        attempt.end_with(refusal("`invoke` or `stream` in async code", advice))
    return asyncio.run(call())
