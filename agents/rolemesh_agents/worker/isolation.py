"""This module runs attempts in child processes, for `isolation: process`. `child.py` is the other side."""

import asyncio
import os
import signal
import socket
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from rolemesh_agents.calls.measurements import Measurement
from rolemesh_agents.roles import outcome
from rolemesh_agents.roles.loaded import LoadedRole
from rolemesh_agents.roles.outcome import Outcome
from rolemesh_agents.roles.tracing import trace_killed_attempt
from rolemesh_agents.worker.attempt import ClaimedAttempt
from rolemesh_broker.process.process_group import ProcessGroup
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.errors import Code, InvalidMesh
from rolemesh_protocol.messages.result import AttemptError, Usage

_IDLE_SECONDS = 60
_CLOSE_SECONDS = 2


class Pipe:
    """A pipe carries length-prefixed messages between a worker and its child, over a socket."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    async def send(self, *messages: bytes) -> None:
        self._writer.write(b"".join(len(message).to_bytes(4) + message for message in messages))
        await self._writer.drain()

    async def receive(self) -> bytes:
        return await self._reader.readexactly(int.from_bytes(await self._reader.readexactly(4)))

    async def send_outcome(self, ended: Outcome) -> None:
        usage = ended.usage.model_dump_json().encode() if ended.usage else b""
        measured = jsonvalue.dumps(list(map(list, ended.measurements)))
        await self.send(ended.msg_type.encode(), usage, ended.payload, measured, b"stuck" if ended.stragglers else b"")

    async def receive_outcome(self) -> tuple[Outcome, bool]:
        """Return the outcome, and whether a tool's thread is still running in the child."""
        kind, usage, payload, measured, stuck = [await self.receive() for _ in range(5)]
        if kind == b"error":
            ended = outcome.failed(AttemptError.model_validate_json(payload))
        else:
            ended = Outcome(payload, Usage.model_validate_json(usage) if usage else None, suspended=kind == b"event")
        return replace(ended, measurements=[Measurement(*each) for each in jsonvalue.loads(measured)]), bool(stuck)

    def close(self) -> None:
        self._writer.close()


class _Child:
    pipe: Pipe

    def __init__(self, role: LoadedRole) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            arguments = [str(role.mesh_file), role.name, str(theirs.fileno())]
            command = [sys.executable, "-P", "-m", "rolemesh_agents.worker.child", *arguments]
            self._group = ProcessGroup(
                command, cwd=Path.cwd(), env=os.environ, stdout=1, stderr=2, pass_fds=[theirs.fileno()]
            )
        self.idle_since = 0.0

    @property
    def alive(self) -> bool:
        return self._group.process.poll() is None

    async def start(self, store_url: str) -> None:
        self.pipe = Pipe(*await asyncio.open_connection(sock=self._socket))
        try:
            await self.pipe.send(store_url.encode())
            error = (await self.pipe.receive()).decode()
        except (EOFError, OSError):
            raise InvalidMesh(f"the handler's process {await self.kill()} as it started") from None
        if error:
            await self.kill()
            raise InvalidMesh(error)

    async def kill(self, grace: float = 0.2) -> str:
        """End the process and say how it ended. A child that sees its pipe close has `grace` seconds to exit."""
        self.pipe.close()
        until = time.monotonic() + grace
        while self.alive and time.monotonic() < until:  # noqa: ASYNC110 - not an asyncio subprocess
            await asyncio.sleep(0.005)
        await asyncio.to_thread(self._group.kill)
        status = self._group.process.returncode
        return f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"


class ChildPool:
    """The pool runs one attempt at a time in each child. A child is reused until it dies or has to be killed."""

    def __init__(self, role: LoadedRole, store_url: str) -> None:
        self._role = role
        self._store_url = store_url
        self._all: set[_Child] = set()
        self._idle: list[_Child] = []
        self._starting = asyncio.Semaphore(os.cpu_count() or 2)

    async def warm(self) -> None:
        """Start one child, which shows that the handler can be built."""
        self._return_to_pool(await self._take())

    async def _take(self) -> _Child:
        while self._idle:
            if (child := self._idle.pop()).alive:
                return child
            await self._kill(child)
        async with self._starting:
            if self._idle and self._idle[-1].alive:
                return self._idle.pop()
            child = _Child(self._role)
            await child.start(self._store_url)
        self._all.add(child)
        return child

    def _return_to_pool(self, child: _Child) -> None:
        child.idle_since = time.monotonic()
        self._idle.append(child)

    async def _kill(self, child: _Child, grace: float = 0.2) -> str:
        self._all.discard(child)
        return await child.kill(grace)

    async def run(self, attempt: ClaimedAttempt) -> Outcome | None:
        """Cancelling this kills the child, with all that it started."""
        while self._idle and time.monotonic() - self._idle[0].idle_since > _IDLE_SECONDS and len(self._idle) > 1:
            await self._kill(self._idle.pop(0), _CLOSE_SECONDS)
        try:
            child = await self._take()
        except (InvalidMesh, OSError) as error:
            return outcome.failed(AttemptError(code=Code.HANDLER_ERROR, message=str(error), retryable=True))
        if attempt.ctx.cancelled:
            self._return_to_pool(child)
            return None
        attempt.begun_at = began = time.monotonic()
        try:
            await child.pipe.send(attempt.worker.encode(), attempt.request.encode(attempt.stored_payload))
            ended, stuck = await child.pipe.receive_outcome()
        except (EOFError, OSError, asyncio.CancelledError):
            attempt.task = None  # Otherwise a second cancellation would interrupt the kill.
            if attempt.ctx.cancelled:  # Otherwise the attempt counts as lost, and the orchestrator makes its span.
                trace_killed_attempt(attempt.request, time.monotonic() - began)
            how = await self._kill(child, 0 if attempt.ctx.cancelled else 0.2)
            return outcome.failed(AttemptError(code=Code.WORKER_LOST, message=f"the handler's process {how}"))
        attempt.task = None
        if stuck:
            await self._kill(child, 0)
        else:
            self._return_to_pool(child)
        return ended

    async def close(self) -> None:
        with suppress(asyncio.CancelledError):
            await asyncio.gather(*(child.kill(_CLOSE_SECONDS if child in self._idle else 0) for child in self._all))
