"""This module keeps a worker's connection to one remote agent, and says what each of its failures means."""

import asyncio
import os
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import httpx2
from a2a.client import A2ACardResolver, A2AClientError, Client, ClientCallContext, ClientConfig, ClientFactory
from a2a.types import (
    AgentCard,
    CancelTaskRequest,
    GetTaskRequest,
    Message,
    SendMessageRequest,
    StreamResponse,
    Task,
    TaskState,
)
from a2a.utils.errors import A2AError, InternalError, InvalidAgentResponseError, InvalidParamsError, TaskNotFoundError

from rolemesh_agents.models.providers.failures import retry_after
from rolemesh_agents.remote.reply_body import prepare_body
from rolemesh_agents.tools.gateway import OutcomeUnknown
from rolemesh_protocol.errors import PermanentError, RetryableError
from rolemesh_protocol.wording import listing

WORKING_STATES = (TaskState.TASK_STATE_UNSPECIFIED, TaskState.TASK_STATE_SUBMITTED, TaskState.TASK_STATE_WORKING)

_BINDINGS = ("JSONRPC", "HTTP+JSON")
_NOT_TAKEN = (408, 425, 429)
"""A server that answers with one of these has not begun the work."""
_CONNECT_SECONDS = 10
_READ_SECONDS = 60
_CLOSE_SECONDS = 5


class TaskLost(PermanentError):
    """The remote agent no longer knows the task."""


class InvalidMessage(PermanentError):
    """The remote agent has refused what a message holds."""


class RateLimited(RetryableError):
    """The remote agent has answered 429."""


@dataclass(frozen=True)
class _Endpoint:
    client: Client
    takes_json: bool


class RemoteAgent:
    """Requests go only to the origin of the configured URL, whatever the agent card or a redirect says.

    A request raises RetryableError if the agent did not take it, PermanentError if the agent refused it, and
    OutcomeUnknown if the agent may have acted on it.
    """

    def __init__(self, url: str, key_variable: str | None) -> None:
        self._url = httpx2.URL(url)
        self._key_variable = key_variable
        self._http = httpx2.AsyncClient(
            headers={"Accept-Encoding": "identity"},
            timeout=httpx2.Timeout(_READ_SECONDS, connect=_CONNECT_SECONDS),
            limits=httpx2.Limits(max_connections=None),
            follow_redirects=False,
            event_hooks={"request": [self._add_key], "response": [prepare_body]},
        )
        self._endpoint: _Endpoint | None = None
        self._background: set[asyncio.Future[object]] = set()

    async def takes_json(self) -> bool:
        return (await self._connect()).takes_json

    async def send(self, message: Message, traceparent: str) -> StreamResponse:
        """The agent is asked to answer at once with its task. One that does not may take as long as the attempt."""
        client = (await self._connect()).client
        context = ClientCallContext(service_parameters={"traceparent": traceparent}, timeout=86400)
        with self._classifying_errors():
            replies = client.send_message(SendMessageRequest(message=message), context=context)
            (reply,) = [each async for each in replies]
        return reply

    async def task(self, task_id: str, traceparent: str) -> Task:
        client = (await self._connect()).client
        context = ClientCallContext(service_parameters={"traceparent": traceparent})
        with self._classifying_errors():
            return await client.get_task(GetTaskRequest(id=task_id, history_length=0), context=context)

    async def is_open(self, task_id: str, traceparent: str) -> bool:
        """Whether the task is at work, or waits for an answer."""
        try:
            state = (await self.task(task_id, traceparent)).status.state
        except TaskLost:
            return False
        return state in WORKING_STATES or state == TaskState.TASK_STATE_INPUT_REQUIRED

    async def cancel(self, task_id: str) -> None:
        client = (await self._connect()).client
        with self._classifying_errors():
            await client.cancel_task(CancelTaskRequest(id=task_id))

    def in_background(self, work: Awaitable[object]) -> None:
        """Let work outlive its attempt, which has only a moment to stop."""
        future = asyncio.ensure_future(work)
        self._background.add(future)
        future.add_done_callback(self._background.discard)

    async def close(self) -> None:
        if self._background:
            await asyncio.wait(self._background, timeout=_CLOSE_SECONDS)
        await self._http.aclose()

    async def _connect(self) -> _Endpoint:
        if self._endpoint:
            return self._endpoint
        try:
            with self._classifying_errors():
                is_card = self._url.path.endswith(".json")
                card = await A2ACardResolver(self._http, str(self._url)).get_agent_card("/" if is_card else None)
        except OutcomeUnknown as error:  # Reading the card starts nothing.
            raise RetryableError(f"its agent card cannot be read: {error}") from None
        except PermanentError as error:
            raise PermanentError(f"its agent card cannot be read: {error}") from None
        self._endpoint = self._endpoint_in(card)
        return self._endpoint

    def _endpoint_in(self, card: AgentCard) -> _Endpoint:
        offered = list(card.supported_interfaces)
        usable = [each for each in offered if each.protocol_binding in _BINDINGS and self._is_own_origin(each.url)]
        if not usable:
            found = listing([f"{each.protocol_binding:.20} at {each.url:.200}" for each in offered]) or "none"
            raise PermanentError(
                f"its agent card has no JSON-RPC or HTTP+JSON interface on the origin of `a2a`, but: {found}. "
                "If you trust one of those, make it the role's `a2a`"
            )
        own = AgentCard(supported_interfaces=usable)
        config = ClientConfig(
            streaming=False, polling=True, httpx_client=self._http, supported_protocol_bindings=list(_BINDINGS)
        )
        modes = [*card.default_input_modes, *(mode for skill in card.skills for mode in skill.input_modes)]
        takes_json = not modes or any("json" in mode or mode == "*/*" for mode in modes)
        return _Endpoint(ClientFactory(config).create(own), takes_json)

    def _is_own_origin(self, url: str | httpx2.URL) -> bool:
        try:
            other = httpx2.URL(url)
        except httpx2.InvalidURL:
            return False
        return (other.scheme, other.host, other.port) == (self._url.scheme, self._url.host, self._url.port)

    async def _add_key(self, request: httpx2.Request) -> None:
        if not self._is_own_origin(request.url):
            raise PermanentError("a request would have gone to another origin than that of `a2a`")
        if self._key_variable:
            key = os.environ.get(self._key_variable, "").strip()
            if not (key and key.isascii() and key.isprintable()):
                raise PermanentError(f"it needs a key in {self._key_variable}, which is not set or holds no key")
            request.headers["Authorization"] = f"Bearer {key}"

    @contextmanager
    def _classifying_errors(self) -> Iterator[None]:
        try:
            yield
        except PermanentError:
            raise
        except Exception as error:  # noqa: BLE001 - for a malformed reply, the SDK raises all kinds
            self._endpoint = None  # The agent may have moved, so the next request reads its card again.
            raise _classified(error) from None


def _classified(error: Exception) -> Exception:
    """The messages of the HTTP library are left out, because they quote the URL."""
    cause = error.__cause__
    if isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout):
        return RetryableError(f"it cannot be reached: {str(cause) or type(cause).__name__}")
    if isinstance(cause, httpx2.HTTPStatusError):
        status = cause.response.status_code
        after = retry_after(cause.response.headers, {})
        # A proxy also answers 503 if the agent breaks off in mid-request, but then it names no time to try again.
        if status in _NOT_TAKEN or (status == 503 and after is not None):
            return (RateLimited if status == 429 else RetryableError)(f"it answered HTTP {status}", after=after)
    if isinstance(error, TaskNotFoundError):
        return TaskLost("it no longer knows the task")
    if isinstance(error, InvalidParamsError):
        return InvalidMessage(str(error))
    if isinstance(error, A2AError) and not isinstance(error, A2AClientError):
        is_unknown = isinstance(error, InternalError | InvalidAgentResponseError)
        return (OutcomeUnknown if is_unknown else PermanentError)(f"{type(error).__name__}: {error}")
    if isinstance(cause, httpx2.HTTPStatusError):
        status = cause.response.status_code
        advice = ". Check the key in the role's `api_key_env`" if status in (401, 403) else ""
        return (OutcomeUnknown if status >= 500 else PermanentError)(f"it answered HTTP {status}{advice}")
    if isinstance(cause, httpx2.HTTPError):
        return OutcomeUnknown(f"the connection broke: {type(cause).__name__}")
    return OutcomeUnknown(f"its reply is not valid: {cause or error!s:.300}")
