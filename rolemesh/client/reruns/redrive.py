"""Work out where dead letters are tried again, and which writes that would repeat."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from rolemesh.client.reruns.writes import Address, RunWrites
from rolemesh_protocol import ids, jsonvalue
from rolemesh_protocol.errors import Conflict, InvalidInput, NotFound
from rolemesh_protocol.inbox.events import Redrive, Resume
from rolemesh_protocol.runs.export import Export
from rolemesh_protocol.runs.records import DeadLetter

ReadRun = Callable[[str], Awaitable[Export]]


@dataclass
class PreparedRedrive:
    """The dead letters that are tried again in one run."""

    run: Export
    tasks: dict[str, Redrive] = field(default_factory=dict)
    corrected: dict[Address, bool] = field(default_factory=dict)

    def add(self, letter: DeadLetter, address: Address, redrive: Redrive) -> None:
        if not (status := self.run.root.head.status).ended:
            raise Conflict(f"run {self.run.run} is still {status}. Try again when it has ended")
        run, node = self.run.root, None
        for path in address:
            run = self.run.runs.get(node.get("child", ""), run) if node else run
            node = run.nodes.get(path) or {"kind": "missing"}
        if not (node and node["kind"] == "task" and node.get("status") == "failed"):
            raise Conflict(f"the work of {letter.id} has since been done anew. Discard this dead letter")
        if jsonvalue.fingerprint(redrive.input) == jsonvalue.fingerprint(run.value(node.get("input"))):
            redrive = Redrive(corrected=redrive.corrected and "input" not in node)  # The task keeps its journal.
        task = ids.task_id(run.head.id, node["number"])
        if task != letter.id:
            redrive = redrive.model_copy(update={"letter": letter.id})
        if task != letter.id or task not in self.tasks:
            self.tasks[task] = redrive
        self.corrected[address] = redrive.corrected

    def writes(self) -> list[str]:
        return RunWrites(self.run, self.run.run).on_resume(self.corrected)

    def request(self) -> Resume:
        return Resume(run_id=self.run.run, tasks=self.tasks, fork_id=ids.new_id(), last_fork=_last_fork(self.run))


async def prepare_redrives(read: ReadRun, letters: Sequence[DeadLetter], redrive: Redrive) -> list[PreparedRedrive]:
    """A run that an earlier redrive has forked goes on in that fork, so one run gathers all the corrections."""
    origins: dict[str, tuple[dict[str, Address], PreparedRedrive]] = {}
    plans: dict[str, PreparedRedrive] = {}
    for letter in letters:
        if letter.run_id is None or letter.path is None:
            raise InvalidInput(f"{letter.id} is a stray message, with no task to try again. Discard it")
        origin_id = letter.run_id if letter.kind == "undo" else ids.root_of(letter.run_id)
        if origin_id not in origins:
            origin = await read(origin_id)
            latest = origin if letter.kind == "undo" else await _latest_fork(read, origin)
            origins[origin_id] = _run_addresses(origin), plans.setdefault(latest.run, PreparedRedrive(latest))
        addresses, plan = origins[origin_id]
        if letter.run_id not in addresses:
            raise Conflict(f"the work of {letter.id} has since been done anew. Discard this dead letter")
        plan.add(letter, (*addresses[letter.run_id], letter.path), redrive)
    return list(plans.values())


def _last_fork(export: Export) -> str | None:
    return next((event["fork"] for event in reversed(export.root.history) if event["type"] == "run_forked"), None)


async def _latest_fork(read: ReadRun, export: Export) -> Export:
    while fork := _last_fork(export):
        try:
            export = await read(fork)
        except NotFound:  # The fork was deleted, or its retention is over.
            break
    return export


def _run_addresses(export: Export) -> dict[str, Address]:
    """The address of the exported run and of each run below it."""
    addresses: dict[str, Address] = {export.run: ()}
    pending = [export.run]
    while pending:
        parent = pending.pop()
        for path, node in export.runs[parent].nodes.items():
            if (child := node.get("child")) in export.runs:
                addresses[child] = (*addresses[parent], path)
                pending.append(child)
    return addresses
