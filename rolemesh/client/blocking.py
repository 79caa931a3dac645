"""The same client for code that is not async. Each call runs on a background loop, so any thread may use it."""

import asyncio
import os
import threading
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from rolemesh.client.asynchronous import UNCHANGED, AsyncClient, AsyncRun
from rolemesh.client.submission import listed

P = ParamSpec("P")
T = TypeVar("T")


def _blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        result: T = self._await(method(self._twin, *args, **kwargs))
        return result

    call.__name__, call.__doc__ = method.__name__, method.__doc__
    return call


def _iterating(
    method: Callable[Concatenate[Any, P], AsyncIterator[T]],
) -> Callable[Concatenate[Any, P], Iterator[T]]:
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        items = method(self._twin, *args, **kwargs)
        while (item := self._await(anext(items, None))) is not None:
            yield item

    call.__name__, call.__doc__ = method.__name__, method.__doc__
    return call


class Client:
    def __init__(self, mesh: str, redis_url: str | None = None) -> None:
        """`mesh` is the `name` in mesh.yaml. `redis_url` defaults to ROLEMESH_REDIS_URL."""
        self._address = (mesh, redis_url)
        self._lock = threading.Lock()
        self._start()

    def _start(self) -> None:
        self._client = AsyncClient(*self._address)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="rolemesh-client", daemon=True)
        self._thread.start()
        self._pid: int | None = os.getpid()

    @property
    def _twin(self) -> AsyncClient:
        """A forked process, such as a web server's worker, has lost the loop's thread and starts its own."""
        if self._pid != os.getpid():  # A lock taken on every call could be forked while another thread held it.
            with self._lock:
                if self._pid != os.getpid():
                    self._start()
        return self._client

    def _await(self, awaitable: Awaitable[T]) -> T:
        async def wait() -> T:
            return await awaitable

        future = asyncio.run_coroutine_threadsafe(wait(), self._loop)
        try:
            return future.result()
        finally:
            future.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            if self._pid == os.getpid():
                self._pid = None
                self._await(self._client.close())
                self._await(self._loop.shutdown_asyncgens())
                self._loop.call_soon_threadsafe(self._loop.stop)
                self._thread.join()
                self._loop.close()

    def submit(
        self,
        workflow: str,
        input: Any = None,
        *,
        id: str | None = None,
        priority: int = 5,
        thread: str | None = None,
        pinned: Sequence[str] = (),
        metadata: Mapping[str, Any] | None = None,
        traceparent: str | None = None,
    ) -> "Run":
        """Once this returns, the run is stored. The same id gives the same run; with another input, Conflict."""
        return self.submit_many(
            workflow,
            [input],
            ids=[id],
            priority=priority,
            thread=thread,
            pinned=pinned,
            metadata=metadata,
            traceparent=traceparent,
        )[0]

    def submit_many(
        self,
        workflow: str,
        inputs: Iterable[Any],
        *,
        ids: Iterable[str | None] | None = None,
        priority: int = 5,
        thread: str | None = None,
        pinned: Sequence[str] = (),
        metadata: Mapping[str, Any] | None = None,
        traceparent: str | None = None,
    ) -> list["Run"]:
        """If it raises partway, the error's `accepted` holds the ids of the leading runs that were stored."""
        values, names = listed("inputs", inputs), None if ids is None else listed("ids", ids)
        return self._runs(
            self._twin.submit_many(
                workflow,
                values,
                ids=names,
                priority=priority,
                thread=thread,
                pinned=pinned,
                metadata=metadata,
                traceparent=traceparent,
            )
        )

    def get(self, id: str) -> "Run":
        return Run(self, self._await(self._twin.get(id)).id)

    def redrive(self, *letter_ids: str, input: Any = UNCHANGED, repeat_writes: bool = False) -> list["Run"]:
        """Try these tasks again, and give the runs that go on. See AsyncClient.redrive."""
        return self._runs(self._twin.redrive(*letter_ids, input=input, repeat_writes=repeat_writes))

    def _runs(self, runs: Awaitable[Sequence[AsyncRun]]) -> list["Run"]:
        return [Run(self, run.id) for run in self._await(runs)]

    runs = _iterating(AsyncClient.runs)
    dead_letters = _iterating(AsyncClient.dead_letters)
    dead_letter = _blocking(AsyncClient.dead_letter)
    discard = _blocking(AsyncClient.discard)
    approvals = _iterating(AsyncClient.approvals)
    approval = _blocking(AsyncClient.approval)
    approve = _blocking(AsyncClient.approve)
    reject = _blocking(AsyncClient.reject)
    answer = _blocking(AsyncClient.answer)
    release = _blocking(AsyncClient.release)
    status = _blocking(AsyncClient.status)
    pause = _blocking(AsyncClient.pause)
    unpause = _blocking(AsyncClient.unpause)


class Run:
    def __init__(self, client: Client, id: str) -> None:
        self._client = client
        self._await = client._await
        self.id = id

    def __repr__(self) -> str:
        return f"<Run {self.id}>"

    @property
    def _twin(self) -> AsyncRun:
        return AsyncRun(self._client._twin, self.id)

    def fork(
        self,
        step: str,
        *,
        input: Any = UNCHANGED,
        step_input: Any = UNCHANGED,
        current: bool = False,
        repeat_writes: bool = False,
    ) -> "Run":
        """A new run that reuses what succeeded upstream of `step`. See AsyncRun.fork."""
        forking = self._twin.fork(
            step, input=input, step_input=step_input, current=current, repeat_writes=repeat_writes
        )
        return Run(self._client, self._await(forking).id)

    export = _blocking(AsyncRun.export)
    delete = _blocking(AsyncRun.delete)
    redact = _blocking(AsyncRun.redact)
    status = _blocking(AsyncRun.status)
    info = _blocking(AsyncRun.info)
    wait = _blocking(AsyncRun.wait)
    result = _blocking(AsyncRun.result)
    cancel = _blocking(AsyncRun.cancel)
    resume = _blocking(AsyncRun.resume)
    input = _blocking(AsyncRun.input)
    steps = _blocking(AsyncRun.steps)
    output_of = _blocking(AsyncRun.output_of)
    journal = _blocking(AsyncRun.journal)
    events = _iterating(AsyncRun.events)
