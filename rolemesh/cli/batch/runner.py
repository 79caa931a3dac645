"""This module submits the runs of `run` and `submit`, and waits for those of `run` and `wait`."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from rolemesh.cli import output
from rolemesh.cli.batch.inputs import InputBatch
from rolemesh.cli.batch.progress import BatchProgress
from rolemesh.cli.batch.text import print_text
from rolemesh.cli.batch.window import InFlightWindow, RemoteWindow
from rolemesh.cli.connection import MeshConnection, is_over_http
from rolemesh.cli.output import FAILED, INTERRUPTED, PipeClosed, print_data, print_note
from rolemesh.client.run import AsyncRun
from rolemesh.client.views import MeshStatus
from rolemesh.rows import Row
from rolemesh_protocol.duration import parse_duration
from rolemesh_protocol.errors import InvalidInput, Overloaded, RolemeshError
from rolemesh_protocol.wording import count

_ROWS_PER_CALL = 200


class _RunsInFlight:
    """The runs that a command is waiting for."""

    def __init__(self, progress: BatchProgress, *, stream: bool = False) -> None:
        self._stream = stream
        self.progress = progress
        self.runs: dict[int, tuple[AsyncRun, float]] = {}
        """Each unfinished run with its time of submission, by its position in the batch. The oldest comes first."""
        self.changed = asyncio.Event()
        self.ended = 0
        self.unsent: deque[Row] = deque()

    def follow(self, group: asyncio.TaskGroup, index: int, run: AsyncRun | RolemeshError) -> None:
        async def wait(run: AsyncRun) -> None:
            if self._stream:
                await print_text(run)
            ended = await run.wait()
            del self.runs[index]
            self.ended += 1
            self.progress.add(index, ended)
            self.changed.set()

        if isinstance(run, RolemeshError):
            self.progress.add(index, run)
        else:
            self.runs[index] = (run, time.monotonic())
            group.create_task(wait(run))

    def finish(self, connection: MeshConnection, work: Callable[[], Awaitable[None]], timeout: str | None) -> int:
        """Run `work` until it ends, times out or is interrupted. Print the outcome, and return the exit status."""
        try:
            seconds = None if timeout is None else parse_duration(timeout)
        except ValueError as error:
            raise InvalidInput(f"--timeout: {error}") from None

        async def with_timeout(_: MeshConnection) -> None:
            try:
                async with asyncio.timeout(seconds):
                    await work()
            except* TimeoutError:
                print_note(f"Stopped waiting after {timeout}.")
                for index, (run, _submitted_at) in self.runs.items():
                    self.progress.add(index, await run.info())
            except* (RolemeshError, PipeClosed) as errors:
                raise errors.exceptions[0] from None

        try:
            with self.progress:
                connection.run(with_timeout)
        except KeyboardInterrupt:
            return INTERRUPTED
        finally:
            with suppress(PipeClosed):
                self.progress.flush()
            self._note_unfinished()
        return self.progress.summarise()

    def unfinished(self) -> Iterator[AsyncRun]:
        return (run for run, _ in self.runs.values())

    def _note_unfinished(self) -> None:
        if run_ids := [run.id for run, _ in self.runs.values()]:
            which = " ".join(run_ids) if len(run_ids) <= 5 else "RUN..."
            print_note(
                f"{count(len(run_ids), 'unfinished run')} will go on whenever the mesh is running. "
                f"See `rolemesh wait {which}` and `rolemesh runs cancel`."
            )
        if self.unsent and (line := self.unsent[0].line):
            print_note(f"Not submitted: {count(len(self.unsent), 'row')}, from line {line} on.")


def run_batch(
    batch: InputBatch,
    max_in_flight: int | None,
    timeout: str | None,
    *,
    as_json: bool,
    stream: bool = False,
    in_process: bool = False,
) -> int:
    """Submit the rows as fast as the mesh can take them, and wait for their runs. Return the exit status."""
    lines = [row.line for row in batch.rows]
    in_flight = _RunsInFlight(
        BatchProgress(lines, batch.workflow, many=batch.from_file, as_json=as_json), stream=stream
    )
    connection = batch.connection
    fixed = max_in_flight if batch.from_file else 1
    window = (
        RemoteWindow(batch.summary, fixed) if is_over_http() else InFlightWindow(connection.mesh, batch.workflow, fixed)
    )
    reported_missing: list[str] = []

    def on_status(status: MeshStatus | None) -> None:
        oldest = next((time.monotonic() - at for _, at in in_flight.runs.values()), 0)
        window.update(status, len(in_flight.runs), in_flight.ended, oldest)
        in_flight.changed.set()
        if (missing := window.missing(status)) and missing != reported_missing:
            print_note(f"waiting: role {', '.join(missing)} has no worker or is paused, so no more rows are submitted")
        reported_missing[:] = missing

    async def submit_rows() -> None:
        async with asyncio.TaskGroup() as group:
            rows_per_call = _ROWS_PER_CALL
            while in_flight.unsent:
                room = max(0, window.size - len(in_flight.runs))
                rows = list(islice(in_flight.unsent, min(rows_per_call, room)))
                try:
                    runs = await batch.submit(rows)
                except Overloaded:
                    if len(rows) == 1 and not in_flight.runs:
                        raise
                    runs = []
                    rows_per_call = max(1, len(rows) // 2)
                for run in runs:
                    in_flight.follow(group, in_flight.unsent.popleft().number - 1, run)
                if not runs:
                    in_flight.changed.clear()
                    await in_flight.changed.wait()

    async def work() -> None:
        if not connection.may("read"):
            raise InvalidInput("waiting for runs needs a key with the scope `read`. Use `rolemesh submit`")
        in_flight.unsent.extend(batch.rows)
        await connection.start_for([batch.workflow], in_process=in_process)
        on_status(await connection.status())
        await connection.wait_with_notes(submit_rows(), on_status, in_flight.unfinished)

    return in_flight.finish(connection, work, timeout)


def wait_for(mesh_file: Path, run_ids: Sequence[str], tenant: str | None, timeout: str | None, *, as_json: bool) -> int:
    """Wait for existing runs, and return the exit status."""
    connection = MeshConnection(mesh_file)
    in_flight = _RunsInFlight(BatchProgress([None] * len(run_ids), None, many=len(run_ids) > 1, as_json=as_json))

    async def follow(runs: Sequence[AsyncRun]) -> None:
        async with asyncio.TaskGroup() as group:
            for index, run in enumerate(runs):
                in_flight.follow(group, index, run)

    async def work() -> None:
        runs = [await connection.client.get(run_id, tenant=tenant) for run_id in run_ids]
        if unfinished := {info.workflow for run in runs if not (info := await run.info()).status.ended}:
            await connection.start_for(unfinished)
        await connection.wait_with_notes(follow(runs), runs=in_flight.unfinished)

    return in_flight.finish(connection, work, timeout)


def submit_batch(batch: InputBatch, *, as_json: bool) -> int:
    """Submit the rows and print their runs' ids, without waiting. Return the exit status."""

    def print_id(run_id: str) -> None:
        print_data(output.as_json({"id": run_id, "workflow": batch.workflow}) if as_json else run_id)

    async def work(connection: MeshConnection) -> int:
        status = 0
        for start in range(0, len(batch.rows), _ROWS_PER_CALL):
            rows = batch.rows[start : start + _ROWS_PER_CALL]
            try:
                runs = await batch.submit(rows)
            except RolemeshError as error:
                for run_id in error.accepted:
                    print_id(run_id)
                unsent = [row for row in rows if row.error is None][len(error.accepted) :]
                if batch.from_file and unsent:
                    print_note(f"Row {unsent[0].number} and those after it were not submitted.")
                raise
            for row, run in zip(rows, runs, strict=True):
                if isinstance(run, RolemeshError):
                    print_note(f"Row {row.number} was not submitted: {run}")
                    status = FAILED
                else:
                    print_id(run.id)
        await connection.note_if_idle()
        return status

    return batch.connection.run(work)
