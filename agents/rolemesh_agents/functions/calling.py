"""This module calls a user's function: on the loop if it is async, and in a thread if it is not."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import suppress
from types import CoroutineType
from typing import Any

from rolemesh_agents.functions.forks import ending_forks


async def call_function(
    function: Callable[[], Any],
    *,
    is_async: bool,
    threads: Executor | None,
    on_cancel: Callable[[], None] | None = None,
) -> Any:
    """Return only when the function has really stopped. A thread cannot be cancelled, so this keeps waiting for it.

    With `threads=None`, a sync function gets a new thread. `on_cancel` is called if the caller is cancelled meanwhile.
    """
    if is_async:
        with ending_forks():
            returned = await function()
            return await _result_of(returned) if type(returned) is CoroutineType else returned
    loop, variables = asyncio.get_running_loop(), contextvars.copy_context()
    done = asyncio.Event()
    ended: list[tuple[Any, BaseException | None]] = []

    def work() -> None:
        try:
            with ending_forks():
                ended.append((variables.run(function), None))
        except BaseException as error:  # noqa: BLE001 - a future cannot carry StopIteration
            ended.append((None, error))
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(done.set)

    if threads is None:
        # In a pool, a tool could use up its timeout in the queue, and then start after its call was abandoned.
        threading.Thread(target=work, daemon=True).start()
    else:
        threads.submit(work)
    cancelled = False
    while not ended:
        try:
            await done.wait()
        except asyncio.CancelledError:
            cancelled = True
            if on_cancel:
                on_cancel()
    returned, raised = ended[0]
    if raised is not None:
        raise raised
    if cancelled and inspect.iscoroutine(returned):  # A sync wrapper returned a coroutine that has not started.
        returned.close()
        raise asyncio.CancelledError
    with ending_forks():
        return await _result_of(returned)


async def _result_of(returned: Any) -> Any:
    """A wrapper may return the coroutine of the function that it wraps, without awaiting it."""
    while inspect.isawaitable(returned):
        returned = await returned
    return returned
