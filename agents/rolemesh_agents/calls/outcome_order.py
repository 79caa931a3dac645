"""This module gives a handler's branches the outcomes of their waits in the order in which those waits ended.

In a replay, every outcome is already in the journal. Without an order, the first branch in the code would win every
race, so `asyncio.wait` and `asyncio.as_completed` would give another result than they did the first time.
"""

import asyncio
import heapq
from collections.abc import Callable
from functools import partial
from itertools import count

from rolemesh_agents.calls.handler_tasks import HandlerTasks


class OutcomeOrder:
    """This queue lets one branch go on at a time, and the next once the handler has got as far as it can."""

    def __init__(self, tasks: HandlerTasks) -> None:
        self._tasks = tasks
        self._queue: list[tuple[tuple[int, int], int, asyncio.Future[None]]] = []
        self._arrivals = count()
        self.busy = False
        """Whether a branch has an outcome that it has not yet acted on."""

    async def wait(self, rank: tuple[int, int], on_empty: Callable[[], None]) -> None:
        """Return after every branch with a lower rank has gone on. `on_empty` is called once none is left."""
        if not (self.busy or self._tasks.has_branches):
            return
        released = asyncio.get_running_loop().create_future()
        heapq.heappush(self._queue, (rank, next(self._arrivals), released))
        if not self.busy:
            self.busy = True
            self._tasks.after_quiet(partial(self._release_next, on_empty))
        await released

    def _release_next(self, on_empty: Callable[[], None]) -> None:
        while self._queue:
            *_, released = heapq.heappop(self._queue)
            if not released.cancelled():
                released.set_result(None)
                self._tasks.after_quiet(partial(self._release_next, on_empty))
                return
        self.busy = False
        on_empty()
