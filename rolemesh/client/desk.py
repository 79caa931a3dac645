"""The store's front desk, with no cancellation lost.

redis-py sends each command inside `asyncio.wait_for`. On Python 3.11 that swallows a cancellation which comes
just as the write ends, and a timeout, a Ctrl-C or a closing client would then wait for ever.
"""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from typing import Any

from rolemesh_broker.store.frontdesk import FrontDesk


@contextmanager
def _cancellable() -> Iterator[None]:
    task = asyncio.current_task()
    before = task.cancelling() if task else 0
    yield
    if task and task.cancelling() > before:
        raise asyncio.CancelledError


class Desk(FrontDesk):
    async def _call(self, script: str, *args: Any) -> Any:
        with _cancellable():
            return await super()._call(script, *args)

    async def _read(self, *commands: tuple[Any, ...]) -> list[Any]:
        with _cancellable():
            return await super()._read(*commands)

    async def nodes(self, run_id: str) -> dict[str, bytes]:
        with _cancellable():
            return await super().nodes(run_id)

    async def endings(self) -> AsyncGenerator[list[str]]:
        async with aclosing(super().endings()) as endings:
            while True:
                with _cancellable():
                    ended = await anext(endings)
                yield ended
