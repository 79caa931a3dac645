"""Run one attempt: check the input, call the handler, check the output."""

import asyncio
import contextvars
import inspect
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import suppress
from typing import Any

import structlog

from rolemesh_agents.attempt import outcome
from rolemesh_agents.attempt.context import Context, log_fields
from rolemesh_agents.attempt.handler import Handler
from rolemesh_agents.attempt.outcome import Outcome
from rolemesh_agents.attempt.shapes import from_json
from rolemesh_protocol.errors import Code, InvalidInput, TooLarge
from rolemesh_protocol.messages.envelope import Envelope
from rolemesh_protocol.messages.result import AttemptError


class Runner:
    def __init__(
        self,
        handler: Handler,
        call: Callable[[Any, Context], Any],
        threads: Executor,
        scrub: Callable[[str], str],
    ) -> None:
        self._handler, self._call, self._threads, self._scrub = handler, call, threads, scrub

    async def run(self, request: Envelope, payload: Any, ctx: Context) -> Outcome:
        """Returns only when the handler has really stopped. Nothing that the handler raises gets out."""
        structlog.contextvars.bind_contextvars(**log_fields(request))
        try:
            try:
                value = from_json(self._handler.input, payload)
            except InvalidInput as error:
                return self._misshapen(error, Code.INVALID_INPUT, "input")
            if self._handler.signature.is_async:
                returned = await self._call(value, ctx)
            else:
                returned, error_in_thread = await in_thread(self._threads, lambda: self._call(value, ctx))
                if error_in_thread is not None:
                    return outcome.failed(outcome.raised(error_in_thread, self._scrub))
                if inspect.isawaitable(returned):  # A plain wrapper around an async function.
                    returned = await returned
            try:
                return outcome.succeeded(returned, self._handler.output)
            except InvalidInput as error:
                return self._misshapen(error, Code.INVALID_OUTPUT, "output")
        except BaseException as error:  # noqa: BLE001 - sys.exit() in a handler must not end the worker
            return outcome.failed(outcome.raised(error, self._scrub))

    def _misshapen(self, error: InvalidInput, code: Code, what: str) -> Outcome:
        """A handler that calls a model may do better next time, so a wrong output is retried."""
        if isinstance(error, TooLarge):
            return outcome.failed(AttemptError(code=Code.TOO_LARGE, message=f"the handler's {what}: {error}"))
        message = self._scrub(f"the handler's {what} is not valid: {error}")
        return outcome.failed(AttemptError(code=code, message=message, retryable=code is Code.INVALID_OUTPUT))


async def in_thread(threads: Executor, function: Callable[[], Any]) -> tuple[Any, BaseException | None]:
    """What the function returned or raised. A thread cannot be cancelled, so this outwaits a cancellation."""
    loop, variables = asyncio.get_running_loop(), contextvars.copy_context()
    done = asyncio.Event()
    ended: list[tuple[Any, BaseException | None]] = []

    def work() -> None:
        try:
            ended.append((variables.run(function), None))
        except BaseException as error:  # noqa: BLE001 - a future cannot carry StopIteration
            ended.append((None, error))
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(done.set)

    threads.submit(work)
    while not ended:
        with suppress(asyncio.CancelledError):
            await done.wait()
    return ended[0]
