"""This module works out in which run each dead letter is tried again, and which writes that would repeat."""

from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from rolemesh.client.reruns.writes import Address, RunWrites
from rolemesh_protocol import ids, jsonvalue, tenants
from rolemesh_protocol.errors import Conflict, InvalidInput, NotFound
from rolemesh_protocol.inbox.events import Redrive, Resume
from rolemesh_protocol.runs import history
from rolemesh_protocol.runs.export import Export
from rolemesh_protocol.runs.records import DeadLetter
from rolemesh_protocol.runs.states import ChildRunState, Status, TaskState

T = TypeVar("T")
ReadExport = Callable[[str], Awaitable[Export]]

_RUNS_AT_ONCE = 8
"""Each run in progress can hold one of the client's 16 connections, and other requests need some too."""


def group_by_run(letters: Iterable[DeadLetter]) -> dict[str, list[str]]:
    """Group the ids of dead letters by top-level run. Each group should be redriven in one call.

    An invalid message belongs to no run, so it forms a group under its own id.
    """
    groups: defaultdict[str, list[str]] = defaultdict(list)
    for letter in letters:
        groups[ids.root_of(letter.run_id or letter.id)].append(letter.id)
    return dict(groups)


def letter_thread(letter: DeadLetter) -> str | None:
    return letter.envelope.get("thread") if letter.run_id else None


def concurrent_groups(runs: Iterable[T], thread_of: Callable[[T], str | None]) -> Iterator[list[T]]:
    """Yield small groups of runs to redrive at once, so that they share the leader's commits.

    The runs of one thread must go on in their order, so each comes in a later group than the one before it.
    """
    earlier_in_thread: Counter[str | None] = Counter()
    by_position: defaultdict[int, list[T]] = defaultdict(list)
    for run in runs:
        thread = thread_of(run)
        by_position[earlier_in_thread[thread]].append(run)
        if thread:
            earlier_in_thread[thread] += 1
    for unrelated in by_position.values():
        for start in range(0, len(unrelated), _RUNS_AT_ONCE):
            yield unrelated[start : start + _RUNS_AT_ONCE]


@dataclass
class PreparedRedrive:
    """The dead letters that are tried again in one run."""

    export: Export
    tasks: dict[str, Redrive] = field(default_factory=dict)
    is_corrected: dict[Address, bool] = field(default_factory=dict)

    def add(self, letter: DeadLetter, address: Address, redrive: Redrive) -> None:
        run = self.export.root
        if not run.head.status.ended:
            raise Conflict(f"run {run.head.id} is still {run.head.status}. Try again when it has ended")
        for path in address[:-1]:
            state = run.state(path)
            if not (isinstance(state, ChildRunState) and state.child in self.export.runs):
                raise _superseded(letter)
            run = self.export.runs[state.child]
        state = run.state(address[-1])
        if not (isinstance(state, TaskState) and state.status is Status.FAILED):
            raise _superseded(letter)
        if redrive.corrected and jsonvalue.fingerprint(redrive.input) == jsonvalue.fingerprint(run.value(state.input)):
            # An input that has not changed is no correction, so the task keeps its journal.
            redrive = Redrive(corrected=state.input is None)
        task_id = ids.task_id(run.head.id, state.number)
        if task_id != letter.id:  # The dead letter is from the run that this one is a fork of.
            self.tasks[task_id] = redrive.model_copy(update={"letter": letter.id})
        else:
            self.tasks.setdefault(task_id, redrive)
        self.is_corrected[address] = redrive.corrected

    @cached_property
    def writes(self) -> list[str]:
        """The writes that would be repeated. Read this only after the last `add`."""
        return RunWrites(self.export, self.export.run).on_resume(self.is_corrected)

    @property
    def thread(self) -> str:
        """Without a thread, this is the submitted run's id, so that a run and its child runs also go on in turn."""
        return self.export.root.head.thread or ids.root_of(self.export.run)

    def request(self) -> Resume:
        head = self.export.root.head
        return Resume(
            run_id=head.id,
            tasks=self.tasks,
            fork_id=tenants.new_run_id(head.tenant),
            last_fork=_last_fork(self.export),
            ended_at=head.ended_at,
        )


async def prepare_redrives(read: ReadExport, letters: Sequence[DeadLetter], redrive: Redrive) -> list[PreparedRedrive]:
    """If an earlier redrive has forked a run, this one goes on in that fork, so one run gathers all corrections."""
    origins: dict[str, tuple[dict[str, Address], PreparedRedrive]] = {}
    by_run: dict[str, PreparedRedrive] = {}
    for letter in letters:
        if letter.run_id is None or letter.path is None:
            raise InvalidInput(f"{letter.id} is an invalid message, with no task to try again. Discard it")
        origin_id = letter.run_id if letter.kind == "undo" else ids.root_of(letter.run_id)
        if origin_id not in origins:
            origin = await read(origin_id)
            latest = origin if letter.kind == "undo" else await _latest_fork(read, origin)
            origins[origin_id] = _run_addresses(origin), by_run.setdefault(latest.run, PreparedRedrive(latest))
        addresses, prepared = origins[origin_id]
        if letter.run_id not in addresses:
            raise _superseded(letter)
        prepared.add(letter, (*addresses[letter.run_id], letter.path), redrive)
    return list(by_run.values())


def _superseded(letter: DeadLetter) -> Conflict:
    return Conflict(f"the work of {letter.id} has since been done anew. Discard this dead letter")


def _last_fork(export: Export) -> str | None:
    newest_first = map(history.parse, reversed(export.root.history))
    return next((event.fork for event in newest_first if isinstance(event, history.RunForked)), None)


async def _latest_fork(read: ReadExport, export: Export) -> Export:
    while fork := _last_fork(export):
        try:
            export = await read(fork)
        except NotFound:  # The fork was deleted, or its retention is over.
            break
    return export


def _run_addresses(export: Export) -> dict[str, Address]:
    """Return the address of the exported run and of each run below it."""
    addresses: dict[str, Address] = {export.run: ()}
    pending = [export.run]
    while pending:
        parent = pending.pop()
        for path, state in export.runs[parent].states().items():
            if isinstance(state, ChildRunState) and state.child in export.runs:
                addresses[state.child] = (*addresses[parent], path)
                pending.append(state.child)
    return addresses
