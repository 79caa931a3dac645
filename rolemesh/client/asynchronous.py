"""The client. It needs no mesh.yaml, and never starts a store."""

import asyncio
import getpass
import os
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from typing import Any, Self

from rolemesh.client import submission as submitting
from rolemesh.client.export import export_run
from rolemesh.client.inspection.steps import describe_steps
from rolemesh.client.paging import Pager
from rolemesh.client.reruns.redrive import prepare_redrives
from rolemesh.client.reruns.writes import RunWrites, refuse_repeats
from rolemesh.client.views import MeshStatus, RunEvent, RunFailed, RunInfo, StepInfo, to_datetime
from rolemesh.client.watcher import RunWatcher, no_such_run, read_runs
from rolemesh_broker.process.settings import Settings
from rolemesh_broker.store.archive.copies import AdminRequest
from rolemesh_broker.store.client.archived import ArchiveClientStore
from rolemesh_protocol import ids, jsonvalue
from rolemesh_protocol.conversion.convert import to_json
from rolemesh_protocol.errors import Code, Conflict, InvalidInput, NotFound, RolemeshError, Unavailable
from rolemesh_protocol.inbox import events
from rolemesh_protocol.messages.result import ScopedBudget
from rolemesh_protocol.messages.waits import Approval
from rolemesh_protocol.redaction.exports import redact, refuse_if_redacted
from rolemesh_protocol.runs.calls import JournalEntry
from rolemesh_protocol.runs.export import Export
from rolemesh_protocol.runs.records import DeadLetter, RunHead, RunStatus
from rolemesh_protocol.runs.states import NodeState, OnErrorState, TaskState, decode_state

UNCHANGED: Any = object()
"""The default of `redrive`'s input, as null is an input too."""

_POLL_SECONDS = 0.1


def _user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return f"uid {os.getuid()}"


class AsyncClient:
    def __init__(self, mesh: str, redis_url: str | None = None) -> None:
        """`mesh` is the `name` in mesh.yaml. `redis_url` defaults to ROLEMESH_REDIS_URL."""
        if not (isinstance(mesh, str) and mesh.isidentifier() and mesh.isascii()):
            raise InvalidInput(f"{mesh!r:.80} cannot be a mesh. Give the `name` from its mesh.yaml")
        settings = Settings.load(redis_url=redis_url) if redis_url else Settings.load()
        self.mesh = mesh
        self._desk = ArchiveClientStore(settings.store_url, mesh)
        self._watcher = RunWatcher(self._desk)
        self.browse = Pager(self._desk)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._watcher.close()
        await self._desk.close()

    # Runs.

    async def submit(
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
    ) -> "AsyncRun":
        """Once this returns, the run is stored. The same id gives the same run; with another input, Conflict."""
        runs = await self.submit_many(
            workflow,
            [input],
            ids=[id],
            priority=priority,
            thread=thread,
            pinned=pinned,
            metadata=metadata,
            traceparent=traceparent,
        )
        return runs[0]

    async def submit_many(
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
    ) -> list["AsyncRun"]:
        """If it raises partway, the error's `accepted` holds the ids of the leading runs that were stored."""
        values = submitting.listed("inputs", inputs)
        shared = submitting.SharedValues(submitting.encode_metadata(metadata), submitting.encode_pinned(pinned))
        names = [None] * len(values) if ids is None else submitting.listed("ids", ids)
        given = [name for name in names if name is not None]
        if len(names) != len(values) or len(set(map(str, given))) != len(given):
            raise InvalidInput("give one id for each input, and no id twice")
        submissions = [
            submitting.prepare(workflow, *run, priority, shared, thread, traceparent)
            for run in zip(values, names, strict=True)
        ]
        accepted: list[str] = []
        try:
            for chunk in submitting.chunks(submissions):
                await submitting.send(self._desk, chunk, shared)
                accepted += (submission.head.id for submission in chunk)
        except RolemeshError as error:
            error.accepted = tuple(accepted)
            raise
        return [AsyncRun(self, run_id) for run_id in accepted]

    async def get(self, id: str) -> "AsyncRun":
        await self._head(id)
        return AsyncRun(self, id)

    async def _head(self, run_id: str) -> RunHead:
        (head,) = await self._desk.heads([run_id]) if run_id.isprintable() else [None]
        if head is None:
            raise no_such_run(run_id)
        return head

    async def _read_whole(self, run_id: str) -> Export:
        return await export_run(self._desk, self.mesh, run_id)

    async def runs(self, *, status: str | None = None, workflow: str | None = None) -> AsyncIterator[RunInfo]:
        """Submitted runs, newest first, without their outputs."""
        if status is not None and status not in set(RunStatus):
            raise InvalidInput(f"{status!r:.40} is not a status. Use one of: {', '.join(RunStatus)}")
        async for head in self._desk.newest_runs(RunStatus(status) if status else None):
            if workflow in (None, head.workflow) and status in (None, head.status):
                yield RunInfo.of(head)

    async def _ask(self, request: events.ControlRequest | AdminRequest) -> str | None:
        request = request.model_copy(update={"request_id": ids.new_id()})
        answer = await (
            self._desk.admin_request(request) if isinstance(request, AdminRequest) else self._desk.request(request)
        )
        if answer is None and not isinstance(request, events.Cancel):
            raise Unavailable("no orchestrator is running, so nothing was changed. Start one, and try again")
        if answer and (error := answer.error):
            kinds: dict[str, type[RolemeshError]] = {
                Code.CONFLICT: Conflict,
                Code.NOT_FOUND: NotFound,
                Code.INVALID_INPUT: InvalidInput,
            }
            raise kinds.get(error.code, RolemeshError)(error.message, code=error.code)
        return answer.run_id if answer else None

    # Dead letters.

    async def dead_letters(self, *, role: str | None = None, code: str | None = None) -> AsyncIterator[DeadLetter]:
        """Open dead letters, newest first."""
        async for letter in self._desk.newest_letters(role):
            if code in (None, letter.code):
                yield letter

    async def _letters(self, letter_ids: Sequence[str]) -> list[DeadLetter]:
        wanted = list(filter(str.isprintable, dict.fromkeys(letter_ids)))
        letters = await self._desk.letters(wanted) if wanted else []
        if missing := set(letter_ids) - {letter.id for letter in letters}:
            raise NotFound(f"there is no open dead letter {min(missing)}. It may have been redriven or discarded")
        return letters

    async def dead_letter(self, id: str) -> DeadLetter:
        """With its whole payload, even one that travelled by reference."""
        (letter,) = await self._letters([id])
        if letter.run_id and (reference := letter.envelope.get("payload_ref")):
            (payload,) = await self._desk.values([(letter.run_id, reference)])
            return letter.model_copy(update={"envelope": {**letter.envelope, "payload": payload}})
        return letter

    async def redrive(self, *letter_ids: str, input: Any = UNCHANGED, repeat_writes: bool = False) -> list["AsyncRun"]:
        """Try these tasks again. Gives the runs that go on: a failed run itself, or a fork of one that succeeded.

        Raises WouldRepeatWrites, having redriven none, if work that wrote would be done anew, unless `repeat_writes`.
        """
        letters = await self._letters(letter_ids)
        redrive = events.Redrive()
        if input is not UNCHANGED:
            if len(letters) != 1:
                raise InvalidInput("a corrected input goes with exactly one dead letter")
            redrive = events.Redrive(corrected=True, input=jsonvalue.loads(to_json(None, input)))
        plans = await prepare_redrives(self._read_whole, letters, redrive)
        refuse_repeats([write for plan in plans for write in plan.writes()], allowed=repeat_writes)
        return [AsyncRun(self, await self._ask(plan.request()) or plan.run.run) for plan in plans]

    async def discard(self, *letter_ids: str) -> None:
        """Close these dead letters. Their runs stay as they are, and can then expire."""
        if await self._letters(letter_ids):
            await self._ask(events.Discard(letters=letter_ids))

    # People.

    async def approvals(self, *, run: str | None = None) -> AsyncIterator[Approval]:
        """What waits for a person, newest first. `run` selects that run's and its children's."""
        async for approval in self._desk.pending_approvals():
            if approval.status == "pending" and run in (None, approval.run_id, ids.root_of(approval.run_id)):
                yield approval

    async def approval(self, id: str) -> Approval:
        """Pending or decided."""
        if found := await self._desk.approvals([id]) if id.isprintable() else []:
            return found[0]
        raise NotFound(f"there is no approval {id}")

    async def approve(
        self, id: str, *, by: str | None = None, note: str | None = None, repeat_writes: bool = False
    ) -> Approval:
        """The same decision twice has no effect, and another one raises Conflict. `by` defaults to the user's name.

        Approving another try of a failed step raises WouldRepeatWrites as `resume` does, unless `repeat_writes`.
        """
        asked = await self.approval(id)
        if asked.kind == "error" and asked.status == "pending":
            writes = RunWrites(await self._read_whole(asked.run_id), asked.run_id).on_approval(id)
            refuse_repeats(writes, allowed=repeat_writes)
        return await self._decide(id, "approved", by, note)

    async def reject(
        self, id: str, *, by: str | None = None, note: str | None = None, release: bool = False
    ) -> Approval:
        return await self._decide(id, "rejected", by, note, release=release)

    async def answer(
        self, id: str, value: Any, *, by: str | None = None, note: str | None = None, release: bool = False
    ) -> Approval:
        """`release` gives a thread that was handed over back to the roles."""
        return await self._decide(
            id, "answered", by, note, answer=jsonvalue.loads(to_json(None, value)), release=release
        )

    async def _decide(self, id: str, verdict: Any, by: str | None, note: str | None, **rest: Any) -> Approval:
        await self.approval(id)
        await self._ask(events.Decide(approval=id, verdict=verdict, by=by or _user_name(), note=note, **rest))
        return await self.approval(id)

    async def release(self, thread: str) -> bool:
        """Give a thread back to the roles. Returns whether it was with a person."""
        return await self._desk.release_thread(submitting.check_thread(thread))

    # Roles.

    async def status(self, roles: Sequence[str] = ()) -> MeshStatus:
        """`roles` are listed even if the mesh has never heard of them."""
        return MeshStatus.of(await self._desk.census(roles))

    async def pause(self, role: str) -> None:
        """No attempt of this role starts until `unpause`. Running ones finish."""
        await self._desk.set_paused(role, True)

    async def unpause(self, role: str) -> None:
        await self._desk.set_paused(role, False)


class AsyncRun:
    def __init__(self, client: AsyncClient, id: str) -> None:
        self._client = client
        self._desk = client._desk
        self.id = id

    def __repr__(self) -> str:
        return f"<AsyncRun {self.id}>"

    async def status(self) -> RunStatus:
        return (await self._client._head(self.id)).status

    async def info(self) -> RunInfo:
        (run,) = await read_runs(self._desk, [self.id])
        if run is None:
            raise no_such_run(self.id)
        return run

    async def wait(self, timeout: float | None = None) -> RunInfo:
        """The run once it has ended, however it ended. A TimeoutError does not cancel it."""
        try:
            async with asyncio.timeout(timeout):
                return await self._client._watcher.wait(self.id)
        except TimeoutError:
            if (run := await self.info()).status.ended:
                return run
            raise TimeoutError(f"run {self.id} is still {run.status} after {timeout:g} s") from None

    async def result(self, timeout: float | None = None) -> Any:
        """The run's output. Raises RunFailed if it failed or was cancelled."""
        run = await self.wait(timeout)
        if run.status is not RunStatus.SUCCEEDED:
            raise RunFailed(run)
        return run.output

    async def cancel(self) -> None:
        """No more of its work starts once this returns. A run that has ended stays as it is."""
        if not (await self.status()).ended:
            await self._client._ask(events.Cancel(run_id=self.id))

    async def resume(self, *, tokens: int | None = None, usd: float | None = None, repeat_writes: bool = False) -> None:
        """Go on with a failed or cancelled run, under a fresh deadline, keeping what succeeded.

        `tokens` and `usd` set its budget anew. What it has already spent still counts.
        Raises WouldRepeatWrites if work that wrote would be done anew, unless `repeat_writes`.
        """
        if not all(0 < amount < 10**12 for amount in (tokens, usd) if amount is not None):
            raise InvalidInput("a budget must be a number above 0")
        raised = ScopedBudget(scope=self.id, tokens=tokens, usd=usd) if tokens or usd else None
        export = await self._client._read_whole(self.id)
        if export.root.head.status.ended and not export.root.head.depth:  # The orchestrator refuses any other.
            refuse_repeats(RunWrites(export, self.id).on_resume({}), allowed=repeat_writes)
        await self._client._ask(events.Resume(run_id=self.id, raised=raised))

    async def export(self) -> Export:
        """The run and its children, whole: what `rolemesh.testing.replay` reads."""
        whole = await self._client._read_whole(self.id)
        if not (fields := await self._desk.redacted_fields()):
            return whole
        if (root := ids.root_of(self.id)) == self.id:
            return await asyncio.to_thread(redact, whole, fields)
        # A child may hold copies of values that only the runs above it name.
        above = await self._client._read_whole(root)
        return await asyncio.to_thread(redact, whole, fields, above)

    async def delete(self) -> None:
        """Remove an ended run for good, with its children, dead letters, cached results and archived copy."""
        await self._client._ask(AdminRequest(action="delete", run_id=self.id))

    async def redact(self, *fields: str) -> bool:
        """Blank these fields, and all copies of their values, in an ended run. Returns whether it had any."""
        if not fields or not all(isinstance(field, str) and field and field.isprintable() for field in fields):
            raise InvalidInput("name at least one field to redact, each as printable text")
        return bool(await self._client._ask(AdminRequest(action="redact", run_id=self.id, fields=fields)))

    async def fork(
        self,
        step: str,
        *,
        input: Any = UNCHANGED,
        step_input: Any = UNCHANGED,
        current: bool = False,
        repeat_writes: bool = False,
    ) -> "AsyncRun":
        """A new run that reuses what succeeded upstream of `step`. `current` uses today's workflow.

        Raises WouldRepeatWrites if a step that runs again has written something, unless `repeat_writes`.
        """
        from rolemesh.client.reruns.fork import prepare_fork

        export = await self._client._read_whole(self.id)
        refuse_if_redacted(export.root.head)
        source, head = export.root, export.root.head
        fork = prepare_fork(export, step, None if step_input is UNCHANGED else to_json(None, step_input))
        refuse_repeats(fork.writes, allowed=repeat_writes)
        shared = submitting.SharedValues(
            *(jsonvalue.dumps(source.values[d]) if d else None for d in (head.metadata, head.pinned))
        )
        given = source.value(head.input) if input is UNCHANGED else input
        submission = submitting.prepare(head.workflow, given, None, head.priority, shared, head.thread)
        inheritance = jsonvalue.dumps(fork.inheritance.model_dump())
        new = submission.head
        new.forked_from, new.inheritance = head.id, jsonvalue.digest(inheritance)
        new.definition = None if current else head.definition
        await submitting.send(self._desk, [submission], [*shared, inheritance, *fork.values])
        return AsyncRun(self._client, new.id)

    async def input(self) -> Any:
        return (await self._desk.values([(self.id, (await self._client._head(self.id)).input)]))[0]

    async def steps(self) -> list[StepInfo]:
        nodes = await self._desk.nodes(self.id)
        return describe_steps(self.id, {path: decode_state(state) for path, state in nodes.items()})

    async def output_of(self, path: str) -> Any:
        """The output of a step, or of anything else that `steps` lists. Null until it has succeeded."""
        return (await self._desk.values([(self.id, (await self._node(path)).output)]))[0]

    async def journal(self, path: str) -> list[JournalEntry]:
        """The model calls, tool calls, delegations and questions of the task at this path, over all attempts."""
        state = await self._node(path)
        if isinstance(state, OnErrorState):
            return await self.journal(f"{path}/try")
        return (await self._desk.journals([state.key]))[0] if isinstance(state, TaskState) else []

    async def _node(self, path: str) -> NodeState:
        state = await self._desk.node(self.id, path) if path.isprintable() else None
        if state is None:
            raise NotFound(f"run {self.id} has not reached a step {path}")
        return decode_state(state)

    async def events(self, *, follow: bool = True) -> AsyncIterator[RunEvent]:
        """The history from its start and, with `follow`, on until the run ends."""
        seen = 0
        while True:
            last = not follow or (await self.status()).ended
            for event in await self._client.browse.feed(self.id).history(seen):
                seen += 1
                yield RunEvent(to_datetime(event.pop("at")), event.pop("type"), event.pop("path", None), event)
            if last:
                return
            await asyncio.sleep(_POLL_SECONDS)
