"""This module cancels a remote task whose run ends while no attempt is there to be stopped."""

import asyncio
import contextvars
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

import structlog

from rolemesh_agents.remote.connection import RemoteAgent
from rolemesh_agents.tools.gateway import OutcomeUnknown
from rolemesh_protocol.errors import PermanentError, RetryableError

log = structlog.get_logger()

HasRunEnded = Callable[[], Awaitable[bool]]

_SHORTEST_PAUSE = 0.5
_LONGEST_PAUSE = 30
_PAUSE_SHARE = 0.2
"""The pause between two reads of a run is this share of the time so far."""


class RunWatchers:
    """A worker has one watcher for each open remote task. It goes on between retries and during a question."""

    def __init__(self, agent: RemoteAgent) -> None:
        self._agent = agent
        self._watchers: dict[str, asyncio.Task[None]] = {}

    def start(self, task_id: str, has_run_ended: HasRunEnded, traceparent: str) -> None:
        if task_id not in self._watchers:
            watch = self._watch(task_id, has_run_ended, traceparent)
            self._watchers[task_id] = asyncio.create_task(watch, context=contextvars.Context())

    def stop(self, task_id: str) -> None:
        if watcher := self._watchers.pop(task_id, None):
            watcher.cancel()

    def close(self) -> None:
        for task_id in list(self._watchers):
            self.stop(task_id)

    async def _watch(self, task_id: str, has_run_ended: HasRunEnded, traceparent: str) -> None:
        began = time.monotonic()
        was_running = False  # An undo may be redriven after its run has ended, and its task must then go on.
        while not await has_run_ended():
            was_running = True
            await asyncio.sleep(min(_LONGEST_PAUSE, _SHORTEST_PAUSE + _PAUSE_SHARE * (time.monotonic() - began)))
        del self._watchers[task_id]
        if was_running:
            self._agent.in_background(self._cancel(task_id, traceparent))

    async def _cancel(self, task_id: str, traceparent: str) -> None:
        with logging_failure_to_cancel(task_id):
            if await self._agent.is_open(task_id, traceparent):  # Another worker may have finished it.
                await self._agent.cancel(task_id)


@contextmanager
def logging_failure_to_cancel(task_id: str) -> Iterator[None]:
    try:
        yield
    except (RetryableError, PermanentError, OutcomeUnknown) as error:
        log.warning("cannot cancel the remote task", remote_task=task_id, error=str(error))
