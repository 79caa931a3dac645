"""AsyncRun reads, follows and changes one run, for async code."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from datetime import datetime
from typing import Any, TypeVar, overload

from rolemesh.client import submission
from rolemesh.client.base import UNCHANGED, BaseClient, ask_leader, describe_repeats, given_inputs
from rolemesh.client.export import export_run
from rolemesh.client.inspection.events import EventReader
from rolemesh.client.inspection.steps import describe_steps
from rolemesh.client.inspection.waits import WaitReader
from rolemesh.client.reads import no_such_run, read_head, read_runs, read_states
from rolemesh.client.reruns.fork import prepare_fork
from rolemesh.client.reruns.writes import RunWrites, refuse_repeats
from rolemesh.client.views import RunEvent, RunFailed, RunInfo, RunWait, StepInfo, Steps, StreamEvent, to_datetime
from rolemesh_broker.store.archive.copies import AdminRequest
from rolemesh_protocol import ids, jsonvalue
from rolemesh_protocol.conversion.convert import to_json
from rolemesh_protocol.conversion.typed_result import typed_result
from rolemesh_protocol.errors import Conflict, InvalidInput, NotFound, RolemeshError, Unavailable
from rolemesh_protocol.inbox import events
from rolemesh_protocol.messages.result import ScopedBudget
from rolemesh_protocol.redaction.exports import redact, refuse_if_redacted
from rolemesh_protocol.runs.calls import JournalEntry
from rolemesh_protocol.runs.export import Export
from rolemesh_protocol.runs.paths import TRY
from rolemesh_protocol.runs.records import RunStatus
from rolemesh_protocol.runs.states import NodeState, OnErrorState, TaskState, decode_state
from rolemesh_protocol.signals import signal_receipts

T = TypeVar("T")

_SIGNAL_RETRY_SECONDS = 20


class AsyncRun:
    """A handle on one run. It holds only the run's id, so each method reads the store."""

    def __init__(self, client: BaseClient, id: str) -> None:
        self._client = client
        self._store = client._store
        self._api = client._api
        self.id = id

    def __repr__(self) -> str:
        return f"<AsyncRun {self.id}>"

    async def status(self) -> RunStatus:
        if self._api:
            return await self._api.get(RunStatus, "runs", self.id, "status")
        return (await read_head(self._store, self.id)).status

    async def info(self) -> RunInfo:
        if self._api:
            return await self._api.get(RunInfo, "runs", self.id, waits=False)
        (run,) = await read_runs(self._store, [self.id])
        if run is None:
            raise no_such_run(self.id)
        return run

    async def wait(self, timeout: float | None = None) -> RunInfo:
        """Return the run once it has ended, in whatever way. A TimeoutError does not cancel the run."""
        try:
            async with asyncio.timeout(timeout):
                return await self._client.inspector.wait(self.id)
        except TimeoutError:
            if (run := await self.info()).status.ended:
                return run
            raise TimeoutError(f"run {self.id} is still {run.status} after {timeout:g} s") from None

    @overload
    async def result(self, timeout: float | None = None, *, output: type[T]) -> T: ...

    @overload
    async def result(self, timeout: float | None = None, *, output: Any = None) -> Any: ...

    async def result(self, timeout: float | None = None, *, output: Any = None) -> Any:
        """Wait for the run's output, as JSON or as the type `output`. Raise RunFailed if it failed or was cancelled."""
        run = await self.wait(timeout)
        if run.status is not RunStatus.SUCCEEDED:
            raise RunFailed(run)
        return typed_result(run.output, output, f"the output of run {self.id}", RolemeshError)

    async def waits(self) -> list[RunWait]:
        """Return what the run and its child runs are waiting for. Work that is under way is not listed."""
        if self._api:
            return await self._api.get(list[RunWait], "runs", self.id, "waits")
        return await WaitReader(self._store).of_run(await read_head(self._store, self.id))

    async def signal(self, name: str, value: Any = None, *, idempotency_key: str | None = None) -> None:
        """Send a value to the run's `wait_for` of this name. Once this returns, it is stored until one reads it.

        The same name and key count once. Raises InvalidInput for the wrong shape, and Conflict if the run has ended.
        """
        request = submission.prepare_signal(self.id, name, value, idempotency_key)
        if self._api:
            path = ("runs", self.id, "signals", name)
            query = {"idempotency_key": request.key}
            await self._api.send("POST", *path, query=query, body=jsonvalue.dumps(request.value), repeatable=True)
            return
        give_up_at = time.monotonic() + _SIGNAL_RETRY_SECONDS
        while not (await self.status()).ended:
            try:
                await ask_leader(self._store, request)
                return
            except (NotFound, Unavailable):  # The run has just moved, or a standby is about to take over.
                if time.monotonic() > give_up_at:
                    raise
            await asyncio.sleep(0.1)
        _, receipt = signal_receipts(name, request.key, request.value)
        try:
            await self._store.values([(self.id, jsonvalue.digest(receipt))])
        except NotFound:
            raise Conflict(f"run {self.id} has ended, so it takes no more signals") from None

    async def cancel(self) -> None:
        """Stop the run, so that no more of its work starts once this returns. A run that has ended stays as it is."""
        if self._api:
            await self._api.send("POST", "runs", self.id, "cancel", repeatable=True)
        elif not (await self.status()).ended:
            async with self._client._audited("cancel", self.id):
                await ask_leader(self._store, events.Cancel(run_id=self.id))

    async def resume(self, *, tokens: int | None = None, usd: float | None = None, repeat_writes: bool = False) -> None:
        """Go on with a failed or cancelled run, under a fresh deadline. Work that succeeded is kept.

        `tokens` and `usd` replace the run's budget. What the run has already spent still counts.
        If resuming would repeat a write, this raises WouldRepeatWrites, unless `repeat_writes` is set.
        """
        if not all(0 < amount < 10**12 for amount in (tokens, usd) if amount is not None):
            raise InvalidInput("a budget must be a number above 0")
        if self._api:
            await self._api.post(
                object, "runs", self.id, "resume", tokens=tokens, usd=usd, repeat_writes=bool(repeat_writes)
            )
            return
        budget = ScopedBudget(scope=self.id, tokens=tokens, usd=usd) if tokens or usd else None
        export = await export_run(self._store, self.id)
        head = export.root.head
        if head.status.ended and not head.depth:  # The orchestrator refuses an unfinished run and a child run.
            refuse_repeats(RunWrites(export, self.id).on_resume({}), allowed=repeat_writes)
        async with self._client._audited("resume", self.id, "with a new budget" if budget else ""):
            await ask_leader(self._store, events.Resume(run_id=self.id, raised=budget, ended_at=head.ended_at or 0))

    async def export(self) -> Export:
        """Return everything about the run and its child runs, in the form that `rolemesh.testing.replay` reads."""
        if self._api:
            return Export.decode(jsonvalue.dumps(await self._api.get(object, "runs", self.id, "export")))
        export = await export_run(self._store, self.id)
        if not (fields := await self._store.redacted_fields()):
            return export
        # A child run may hold copies of values that have their field name only in the runs above it.
        root_id = ids.root_of(self.id)
        related = [] if root_id == self.id else [await export_run(self._store, root_id)]
        return await asyncio.to_thread(redact, export, fields, *related)

    async def delete(self) -> None:
        """Remove an ended run for good, with its child runs, dead letters, cached results and copy in the database."""
        if self._api:
            await self._api.send("DELETE", "runs", self.id)
            return
        async with self._client._audited("delete", self.id):
            await ask_leader(self._store, AdminRequest(action="delete", run_id=self.id))

    async def redact(self, *fields: str) -> bool:
        """Blank these fields, and all copies of their values, in an ended run. Return whether the run had any."""
        if not fields or not all(isinstance(field, str) and field and field.isprintable() for field in fields):
            raise InvalidInput("name at least one field to redact, each as printable text")
        if self._api:
            return (await self._api.post(dict[str, bool], "runs", self.id, "redact", fields=fields))["redacted"]
        async with self._client._audited("redact", self.id, " ".join(fields)):
            return bool(await ask_leader(self._store, AdminRequest(action="redact", run_id=self.id, fields=fields)))

    async def fork(
        self,
        step: str,
        *,
        id: str | None = None,
        input: Any = UNCHANGED,
        step_input: Any = UNCHANGED,
        current: bool = False,
        priority: int | None = None,
        repeat_writes: bool = False,
    ) -> "AsyncRun":
        """Start a new run that reuses what succeeded upstream of `step`. With `current`, it uses today's workflow.

        `priority` defaults to the original's, and with a tenant's key to at most 5. `id` works as in `submit`.
        If a step that runs again has written something, this raises WouldRepeatWrites, unless `repeat_writes` is set.
        """
        if self._api:
            options = {"current": bool(current), "priority": priority, "repeat_writes": bool(repeat_writes)}
            changes = given_inputs(input=input, step_input=step_input)
            forked = await self._api.post(RunInfo, "runs", self.id, "fork", step=step, id=id, **changes, **options)
            return AsyncRun(self._client, forked.id)
        export = await export_run(self._store, self.id)
        original = export.root
        head = original.head
        refuse_if_redacted(head)
        fork = prepare_fork(export, step, None if step_input is UNCHANGED else to_json(None, step_input))
        refuse_repeats(fork.writes, allowed=repeat_writes)
        metadata = jsonvalue.dumps(original.value(head.metadata)) if head.metadata else None
        pinned = jsonvalue.dumps(original.value(head.pinned)) if head.pinned else None
        shared = submission.SharedValues(metadata, pinned)
        value = original.value(head.input) if input is UNCHANGED else input
        priority = head.priority if priority is None else priority
        run = submission.prepare(head.workflow, value, id, priority, shared, head.thread, tenant=head.tenant)
        run.head.forked_from = head.id
        run.head.origin_thread = head.origin_thread
        run.head.inheritance = jsonvalue.digest(fork.inheritance)
        run.head.definition = None if current else head.definition
        async with self._client._audited("fork", self.id, f"as {run.head.id} {describe_repeats(fork.writes)}".strip()):
            await submission.send(self._store, [run], [*shared, fork.inheritance, *fork.values])
        return AsyncRun(self._client, run.head.id)

    async def input(self) -> Any:
        if self._api:
            return await self._api.get(object, "runs", self.id, "input")
        head = await read_head(self._store, self.id)
        return (await self._store.values([(self.id, head.input)]))[0]

    async def steps(self) -> list[StepInfo]:
        """Return the steps in the order in which they began, each followed by the nodes inside it."""
        if self._api:
            return (await self._api.get(Steps, "runs", self.id, "steps", all=True)).items
        if not (states := await read_states(self._store, self.id)):
            await read_head(self._store, self.id)  # A run that is gone raises, as in every other method.
        return describe_steps(self.id, states)

    async def output_of(self, path: str) -> Any:
        """Return the output of a step, or of any other node that `steps` lists. It is None until the node succeeds."""
        if self._api:
            return await self._api.get(object, "runs", self.id, "output", path=path)
        state = await self._state(path)
        return (await self._store.values([(self.id, state.output)]))[0]

    async def journal(self, path: str) -> list[JournalEntry]:
        """Return the model calls, tool calls, delegations and questions of the task at this path, over all attempts."""
        if self._api:
            return await self._api.get(list[JournalEntry], "runs", self.id, "journal", path=path)
        state = await self._state(path)
        if isinstance(state, OnErrorState):
            return await self.journal(f"{path}/{TRY}")
        return await self._store.journal(self.id, state.key) if isinstance(state, TaskState) else []

    async def _state(self, path: str) -> NodeState:
        if path.isprintable() and (state := await self._store.node(self.id, path)):
            return decode_state(state)
        raise NotFound(f"run {self.id} has not reached a step {path}")

    async def events(self, *, follow: bool = True) -> AsyncIterator[RunEvent]:
        """Iterate over the run's history from its start. With `follow`, wait for new events until the run ends."""
        if self._api:
            sent = self._api.follow("runs", self.id, "events", once=not follow, follow=follow, replies=False)
            async with aclosing(sent):
                async for _, event in sent:
                    yield RunEvent(*_common_fields(event))
            return
        async with aclosing(EventReader(self._store, self.id).batches(follow=follow)) as batches:
            async for batch in batches:
                for event in batch:
                    yield RunEvent(to_datetime(event.pop("at")), event.pop("type"), event.pop("path", None), event)

    async def stream(self, *, after: str | None = None) -> AsyncIterator[StreamEvent]:
        """Iterate over the text of the run and its child runs as it is written, with the run's events, until it ends.

        A `delta` adds its `text` to the text at its `path`, and a `reset` discards the text at its `path`.
        The stream begins with the text so far, or goes on after the event whose `id` is `after`.
        """
        if self._api:
            async with aclosing(self._api.follow("runs", self.id, "stream", after=after)) as sent:
                async for id, event in sent:
                    text = event.pop("text")
                    yield StreamEvent(*_common_fields(event), text, id)
            return
        async with aclosing(self._client.inspector.stream(self.id, after).batches()) as batches:
            async for batch in batches:
                for event in batch:
                    yield event


def _common_fields(event: dict[str, Any]) -> tuple[datetime, str, str | None, dict[str, Any]]:
    """Split an event from the HTTP API into the fields of a RunEvent."""
    return datetime.fromisoformat(event.pop("at")), event.pop("type"), event.pop("path"), event
