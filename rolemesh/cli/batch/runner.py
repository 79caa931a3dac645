"""Drive the runs of `run`, `submit` and `wait`."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from rolemesh.cli import output
from rolemesh.cli.batch.inputs import InputBatch
from rolemesh.cli.batch.progress import BatchProgress
from rolemesh.cli.batch.window import InFlightWindow
from rolemesh.cli.connection import MeshConnection
from rolemesh.cli.output import FAILED, INTERRUPTED, PipeClosed, count, print_data, print_note
from rolemesh.client.asynchronous import AsyncRun
from rolemesh.client.views import MeshStatus
from rolemesh.rows import Row
from rolemesh_protocol.duration import parse_duration
from rolemesh_protocol.errors import InvalidInput, Overloaded, RolemeshError

_SUBMIT_ROWS = 200


class _RunsInFlight:
    """The runs that a command is waiting for."""

    def __init__(self, tally: BatchProgress) -> None:
        self.tally = tally
        self.runs: dict[int, tuple[AsyncRun, float]] = {}
        """By position, oldest first, with the time of submission."""
        self.changed = asyncio.Event()
        self.ended = 0
        self.unsent: deque[Row] = deque()

    def follow(self, group: asyncio.TaskGroup, index: int, run: AsyncRun | RolemeshError) -> None:
        async def wait(run: AsyncRun) -> None:
            ended = await run.wait()
            del self.runs[index]
            self.ended += 1
            self.tally.add(index, ended)
            self.changed.set()

        if isinstance(run, RolemeshError):
            self.tally.add(index, run)
        else:
            self.runs[index] = (run, time.monotonic())
            group.create_task(wait(run))

    def finish(
        self, session: MeshConnection, work: Callable[[MeshConnection], Awaitable[None]], timeout: str | None
    ) -> int:
        """Returns the exit status."""
        try:
            seconds = None if timeout is None else parse_duration(timeout)
        except ValueError as error:
            raise InvalidInput(f"--timeout: {error}") from None

        async def bounded(session: MeshConnection) -> None:
            try:
                async with asyncio.timeout(seconds):
                    await work(session)
            except* TimeoutError:
                print_note(f"Stopped waiting after {timeout}.")
                for index, (run, _) in self.runs.items():
                    self.tally.add(index, await run.info())
            except* (RolemeshError, PipeClosed) as errors:
                raise errors.exceptions[0] from None

        try:
            with self.tally:
                session.do(bounded)
        except KeyboardInterrupt:
            return INTERRUPTED
        finally:
            with suppress(PipeClosed):
                self.tally.flush()
            self._note_unfinished()
        return self.tally.summarise()

    def _note_unfinished(self) -> None:
        if run_ids := [run.id for run, _ in self.runs.values()]:
            which = " ".join(run_ids) if len(run_ids) <= 5 else "RUN..."
            print_note(
                f"{count(len(run_ids), 'unfinished run')} will go on whenever the mesh is running. "
                f"See `rolemesh wait {which}` and `rolemesh runs cancel`."
            )
        if self.unsent and (line := self.unsent[0].line):
            print_note(f"Not submitted: {count(len(self.unsent), 'row')}, from line {line} on.")


def run_batch(job: InputBatch, max_in_flight: int | None, timeout: str | None, *, as_json: bool) -> int:
    flight = _RunsInFlight(
        BatchProgress([row.line for row in job.rows], job.workflow, many=job.from_file, as_json=as_json)
    )
    window = InFlightWindow(job.session.mesh, job.workflow, max_in_flight if job.from_file else 1)
    missed: list[str] = []

    def on_status(status: MeshStatus) -> None:
        oldest = next((time.monotonic() - at for _, at in flight.runs.values()), 0)
        window.update(status, len(flight.runs), flight.ended, oldest)
        flight.changed.set()
        if (missing := window.missing(status)) and missing != missed:
            print_note(f"waiting: role {', '.join(missing)} has no worker or is paused, so no more rows are submitted")
        missed[:] = missing

    async def feed() -> None:
        async with asyncio.TaskGroup() as group:
            most = _SUBMIT_ROWS
            while flight.unsent:
                rows = list(islice(flight.unsent, max(0, min(most, window.size - len(flight.runs)))))
                try:
                    runs = await job.submit(rows)
                except Overloaded:
                    if len(rows) == 1 and not flight.runs:
                        raise
                    runs, most = [], max(1, len(rows) // 2)
                for run in runs:
                    flight.follow(group, flight.unsent.popleft().number - 1, run)
                if not runs:
                    flight.changed.clear()
                    await flight.changed.wait()

    async def work(session: MeshConnection) -> None:
        flight.unsent.extend(job.rows)
        await session.start_for([job.workflow])
        on_status(await session.client.status())
        await session.watched(feed(), on_status)

    return flight.finish(job.session, work, timeout)


def wait_for(mesh_file: Path, run_ids: Sequence[str], timeout: str | None, *, as_json: bool) -> int:
    flight = _RunsInFlight(BatchProgress([None] * len(run_ids), None, many=len(run_ids) > 1, as_json=as_json))

    async def follow(runs: Sequence[AsyncRun]) -> None:
        async with asyncio.TaskGroup() as group:
            for index, run in enumerate(runs):
                flight.follow(group, index, run)

    async def work(session: MeshConnection) -> None:
        runs = [await session.client.get(run_id) for run_id in run_ids]
        if unfinished := {info.workflow for run in runs if not (info := await run.info()).status.ended}:
            await session.start_for(unfinished)
        await session.watched(follow(runs))

    return flight.finish(MeshConnection(mesh_file), work, timeout)


def submit_batch(job: InputBatch, *, as_json: bool) -> int:
    def print_id(run_id: str) -> None:
        print_data(output.as_json({"id": run_id, "workflow": job.workflow}) if as_json else run_id)

    async def work(session: MeshConnection) -> int:
        status = 0
        for start in range(0, len(job.rows), _SUBMIT_ROWS):
            rows = job.rows[start : start + _SUBMIT_ROWS]
            try:
                runs = await job.submit(rows)
            except RolemeshError as error:
                for run_id in error.accepted:
                    print_id(run_id)
                if job.from_file:
                    stopped_at = [row for row in rows if row.error is None][len(error.accepted)]
                    print_note(f"Row {stopped_at.number} and those after it were not submitted.")
                raise
            for row, run in zip(rows, runs, strict=True):
                if isinstance(run, RolemeshError):
                    print_note(f"Row {row.number} was not submitted: {run}")
                    status = FAILED
                else:
                    print_id(run.id)
        await session.note_if_idle()
        return status

    return job.session.do(work)
