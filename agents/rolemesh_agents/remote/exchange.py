"""This module sends messages to a remote agent, and waits for its task, so that a later attempt goes on with it.

Each message makes three journal entries: its id, the tool call that sends it, and the state that the task came to.
"""

import asyncio
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import structlog
from a2a.types import Message, Role, StreamResponse, Task, TaskState
from pydantic import BaseModel

from rolemesh_agents.calls.files import AttemptFiles
from rolemesh_agents.calls.journal import Journal
from rolemesh_agents.calls.tool_schema import ToolSchema
from rolemesh_agents.calls.tracker import CallTracker, Suspend
from rolemesh_agents.functions.context import BaseContext
from rolemesh_agents.remote.cancellation import HasRunEnded, RunWatchers, logging_failure_to_cancel
from rolemesh_agents.remote.connection import WORKING_STATES, InvalidMessage, RateLimited, RemoteAgent, TaskLost
from rolemesh_agents.remote.parts import output_of, parts_of, text_in
from rolemesh_agents.tools.gateway import (
    BoundCall,
    LoadedTool,
    OutcomeUnknown,
    ToolFailed,
    ToolGateway,
    ToolImplementation,
)
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.a2a_parts import text_part
from rolemesh_protocol.errors import CallFailed, Code, PermanentError, RetryableError
from rolemesh_protocol.messages.wait_reasons import WaitReason
from rolemesh_protocol.runs.calls import JournalEntry

log = structlog.get_logger()

SEND_TOOL = "a2a_send"

_SHORTEST_PAUSE = 0.02
_LONGEST_PAUSE = 5
_PAUSE_SHARE = 0.2
"""The pause between two reads of a task is this share of the time so far, so a quick task is noticed quickly."""
_MAX_RATE_LIMITS = 6
"""An attempt waits out this many 429s. The next one uses a retry."""


class RemoteState(BaseModel):
    """This is a state in which the remote task stays until it gets a message. The journal stores it."""

    state: str
    """The protocol's name for it, such as `completed` or `input_required`, or else `lost`."""
    output: Any = None
    text: str = ""
    """The text of the status: the agent's question, or why the task failed."""
    task_id: str = ""
    context_id: str = ""
    status: str = ""
    """A digest of the status, by which a new question is told from one that has been answered."""
    refusal: str = ""
    """Why the agent has refused the last answer to this question."""


@dataclass
class Exchange:
    """An exchange holds one attempt's messages to the remote agent. It is also the tool that sends them."""

    agent: RemoteAgent
    watchers: RunWatchers
    journal: Journal
    tracker: CallTracker
    gateway: ToolGateway
    files: AttemptFiles
    as_tool: Callable[[ToolImplementation], LoadedTool]
    has_run_ended: HasRunEnded
    traceparent: str
    entries: list[JournalEntry] = field(default_factory=list)
    """The entries of the latest remote task, in order. If they are void, the next attempt starts a new one."""
    _open_task: str = ""
    _is_rate_limited: bool = False
    _sending: asyncio.Future[StreamResponse] | None = None

    async def ask(self, value: Any, notes: str, after: RemoteState | None) -> RemoteState:
        """Send a message, and wait. It answers the question in `after`, or else starts a task in the same context."""
        question = after if after and after.state == "input_required" else None
        if not question:
            self.entries = []

        async def new_id() -> str:
            return str(uuid.uuid4())

        id_entry = await self.tracker.checkpoint("a2a message id", None, new_id)
        self.entries.append(id_entry)
        arguments = {
            "message_id": id_entry.result,
            "task_id": question.task_id if question else "",
            "context_id": after.context_id if after else "",
            "input": value,
            "notes": notes,
        }
        sent = await self._call_tool(arguments)
        # A person who settles a call that was cut off gives either the task's id or its output.
        if not (isinstance(sent, dict) and isinstance(sent.get("task_id"), str)):
            return RemoteState(state="completed", output=sent)
        if not sent["task_id"]:
            return RemoteState(state="completed", output=sent.get("output"), context_id=sent.get("context_id", ""))
        self._open_task = task_id = sent["task_id"]
        self.watchers.start(task_id, self.has_run_ended, self.traceparent)
        if question and "refusal" in sent:
            return question.model_copy(update={"refusal": sent["refusal"]})
        entry = await self.tracker.checkpoint("a2a task", id_entry.result, lambda: self._wait(task_id, question))
        self.entries.append(entry)
        reached = RemoteState.model_validate(entry.result)
        if reached.state != "input_required":
            self.watchers.stop(task_id)
            self._open_task = ""
        return reached

    async def _call_tool(self, arguments: dict[str, Any]) -> Any:
        """After a 429 the attempt is suspended, which uses no retry and holds no worker."""
        tool = self.as_tool(self)
        try:
            return await self.gateway.call(
                SEND_TOOL,
                arguments,
                own=tool,
                call_id=arguments["message_id"],
                on_end=self.entries.append,
                by_code=True,
            )
        except ToolFailed as failure:
            attempt = self.entries[-1].attempt
            waits = sum(entry.attempt == attempt for entry in self.journal.recorded if entry.error)
            if not self._is_rate_limited or waits >= _MAX_RATE_LIMITS:
                raise
            self.journal.void_causes_of(failure)
            seconds = failure.after or 2**waits

        async def suspend() -> None:
            await self.journal.save()
            message = "the remote agent, which has answered 429"
            raise Suspend(seconds, WaitReason(kind="quota", message=message, until=time.time() + seconds))

        return await self.tracker.run(suspend)

    async def schema(self) -> ToolSchema:
        return ToolSchema(SEND_TOOL, "", {})

    async def bind(self, arguments: dict[str, Any]) -> tuple[dict[str, Any], BoundCall]:
        """The card and the files are read before the call begins, so that a failure there leaves nothing in doubt."""
        try:
            takes_json = await self.agent.takes_json()
        except (RetryableError, PermanentError) as error:
            raise _failed(error) from None
        parts = await parts_of(arguments["input"], self.files, takes_json=takes_json)
        notes = [text_part(arguments["notes"])] if arguments["notes"] else []
        ids = {name: arguments[name] for name in ("message_id", "task_id", "context_id")}
        message = Message(role=Role.ROLE_USER, parts=parts + notes, **ids)

        async def send(_ctx: BaseContext) -> Any:
            # The request outlives a cancellation, because only its reply names the task that has to be cancelled.
            self._sending = asyncio.ensure_future(self.agent.send(message, self.traceparent))
            try:
                reply = await asyncio.shield(self._sending)
            except RateLimited:
                self._is_rate_limited = True
                raise
            except PermanentError as error:
                if message.task_id and not await self.agent.is_open(message.task_id, self.traceparent):
                    return {"task_id": message.task_id}  # The task has ended while its question was open.
                if message.task_id and isinstance(error, InvalidMessage):
                    return {"task_id": message.task_id, "refusal": str(error)}
                raise
            if reply.HasField("task"):
                if not reply.task.id:
                    raise OutcomeUnknown("its reply has a task with no id")
                return {"task_id": reply.task.id}
            output = await output_of([reply.message.parts], self.files)
            return {"task_id": "", "context_id": reply.message.context_id, "output": output}

        return arguments, send

    async def _wait(self, task_id: str, answered: RemoteState | None) -> Any:
        """Read the task until it stops working. A read changes nothing, so an outage uses no retry."""
        began = time.monotonic()
        has_warned = False
        task = self._sent_task()
        while task is None or task.status.state in WORKING_STATES or (answered and _digest(task) == answered.status):
            if task and task.status.state in WORKING_STATES:
                answered = None
            pause = min(_LONGEST_PAUSE, _SHORTEST_PAUSE + _PAUSE_SHARE * (time.monotonic() - began))
            await asyncio.sleep(pause)
            try:
                task = await self.agent.task(task_id, self.traceparent)
            except TaskLost:
                return RemoteState(state="lost", task_id=task_id).model_dump()
            except PermanentError as error:
                raise _failed(error) from None
            except (RetryableError, OutcomeUnknown) as error:
                if not has_warned:
                    log.warning("cannot read the remote task", remote_task=task_id, error=str(error))
                has_warned = True
                await asyncio.sleep(getattr(error, "after", None) or pause)
        return self.gateway.scrub.data((await self._state_of(task)).model_dump())

    def _sent_task(self) -> Task | None:
        """Return the task in the reply to the latest message, if this attempt has got that reply."""
        sending, self._sending = self._sending, None
        return sending.result().task if sending and sending.done() and not sending.exception() else None

    async def _state_of(self, task: Task) -> RemoteState:
        state = TaskState.Name(task.status.state).removeprefix("TASK_STATE_").lower()
        status_parts = task.status.message.parts
        groups = [artifact.parts for artifact in task.artifacts] or [status_parts]
        return RemoteState(
            state=state,
            output=await output_of(groups, self.files) if state == "completed" else None,
            text="" if state == "completed" else text_in(status_parts),
            task_id=task.id,
            context_id=task.context_id,
            status=_digest(task),
        )

    def stop(self, *, for_good: bool) -> None:
        """The attempt is over. If no other will go on with the remote task, that task is cancelled."""
        if for_good:
            self.watchers.stop(self._open_task)
            self.agent.in_background(self._cancel())
        elif self._sending:
            self._sending.cancel()

    async def _cancel(self) -> None:
        with logging_failure_to_cancel(self._open_task):
            reply = await self._sending if self._sending and not self._open_task else None
            if task_id := self._open_task or (reply.task.id if reply else ""):
                await self.agent.cancel(task_id)


def _digest(task: Task) -> str:
    return jsonvalue.digest(task.status.SerializeToString(deterministic=True))


def _failed(error: RetryableError | PermanentError) -> CallFailed:
    is_retryable = isinstance(error, RetryableError)
    after = error.after if isinstance(error, RetryableError) else None
    return CallFailed(Code.TOOL_ERROR, f"the remote agent: {error}", retryable=is_retryable, after=after)
