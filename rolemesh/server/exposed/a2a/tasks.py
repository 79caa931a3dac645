"""This module shows a run as an A2A task, and the run's stream as that task's updates."""

import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import NamedTuple

from a2a.types import (
    Artifact,
    Message,
    Part,
    Role,
    Task,
    TaskArtifactUpdateEvent,
    TaskState,
    TaskStatus,
    TaskStatusUpdateEvent,
)
from a2a.utils.constants import INTERRUPTED_TASK_STATES, TERMINAL_TASK_STATES

from rolemesh.client.asynchronous import AsyncClient
from rolemesh.client.run import AsyncRun
from rolemesh.client.views import RunInfo, StreamEvent, to_datetime
from rolemesh.server.exposed.a2a.parts import file_parts
from rolemesh.server.exposed.messages import reply_of
from rolemesh.server.exposed.questions import open_question
from rolemesh.server.exposed.replies import failure_of
from rolemesh.server.exposed.reply_text import ReplyText
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.a2a_parts import data_part, text_part
from rolemesh_protocol.errors import ExpressionError, TooLarge
from rolemesh_protocol.mesh.model import ChatMapping
from rolemesh_protocol.messages.waits import Approval
from rolemesh_protocol.runs.exposed import ExposedWorkflow, ReplySource
from rolemesh_protocol.runs.records import RunStatus

STATES = {
    RunStatus.QUEUED: TaskState.TASK_STATE_SUBMITTED,
    RunStatus.RUNNING: TaskState.TASK_STATE_WORKING,
    RunStatus.WAITING: TaskState.TASK_STATE_WORKING,
    RunStatus.SUCCEEDED: TaskState.TASK_STATE_COMPLETED,
    RunStatus.FAILED: TaskState.TASK_STATE_FAILED,
    RunStatus.CANCELLED: TaskState.TASK_STATE_CANCELED,
}

_REPLY = "reply"
_OUTPUT = "output"
_BRIEF_WAITS = ("user", "orchestrator", "busy_workers")
"""Nearly every run passes through these waits, so a caller is not told of them."""
_STATUS_EVENTS = ("user_", "person_", "approval_", "sleep_", "signal_")
"""The status is read again after an event whose type starts like this."""
_STATUS_SECONDS = 3
"""The status is also read this often, because a child run's waits leave no event in its parent's stream."""

Update = TaskStatusUpdateEvent | TaskArtifactUpdateEvent


def is_final(status: TaskStatus) -> bool:
    """Whether a request that follows the task ends here: the task has ended, or it needs the caller's answer."""
    return status.state in TERMINAL_TASK_STATES or status.state in INTERRUPTED_TASK_STATES


@dataclass
class RunTask:
    """This is one run, seen as a task. All that it shows is read from the store, so any replica shows the same."""

    client: AsyncClient
    workflow: ExposedWorkflow
    base_url: str
    run: AsyncRun
    info: RunInfo
    """The run as it was last read."""

    @property
    def context_id(self) -> str:
        return self.info.thread or self.info.id

    async def refresh(self) -> None:
        self.info = await self.run.info()

    async def snapshot(self, *, artifacts: bool = True) -> Task:
        status = await self.status()
        made = await self.artifacts() if artifacts else []
        return Task(id=self.info.id, context_id=self.context_id, status=status, artifacts=made)

    async def status(self) -> TaskStatus:
        waits = [] if self.info.status.ended else await self.run.waits()
        if waits:  # The run may have moved on before its waits were read.
            await self.refresh()
        info = self.info
        status = TaskStatus(state=STATES[info.status])
        changed_at = info.ended_at or info.started_at or info.submitted_at
        parts: list[Part] = []
        if not info.status.ended:
            asks = any(wait.kind == "user" for wait in waits)
            if asks and (question := await open_question(self.client, self.run)):
                return self._asking(question)
            if reasons := [wait.message for wait in waits if wait.kind not in _BRIEF_WAITS]:
                parts = [text_part(f"The run waits for {'; and for '.join(reasons[:5])}")]
        elif info.status is not RunStatus.SUCCEEDED:
            parts = [text_part(str(await failure_of(self.client, info)))]
        if parts:
            status.message.CopyFrom(self._message(jsonvalue.fingerprint([info.id, parts[0].text]), parts))
        status.timestamp.FromDatetime(changed_at)
        return status

    def _asking(self, question: Approval) -> TaskStatus:
        message = self._message(question.id, [text_part(question.question)])
        if question.output_schema:
            message.metadata["answerSchema"] = jsonvalue.dumps(question.output_schema).decode()
        status = TaskStatus(state=TaskState.TASK_STATE_INPUT_REQUIRED, message=message)
        status.timestamp.FromDatetime(to_datetime(question.asked_at))
        return status

    def _message(self, id: str, parts: Sequence[Part]) -> Message:
        return Message(
            message_id=id, task_id=self.info.id, context_id=self.context_id, role=Role.ROLE_AGENT, parts=parts
        )

    async def artifacts(self) -> list[Artifact]:
        """The reply is text. An output that is not text comes as well, with its files."""
        if self.info.status is not RunStatus.SUCCEEDED:
            return []
        output = self.info.output
        try:
            reply = reply_of(self.workflow.chat, output)
        except (ExpressionError, TooLarge):  # The run has succeeded all the same, so its caller gets the output.
            reply = reply_of(ChatMapping(), output)
        artifacts = [_reply_artifact(reply)]
        if not isinstance(output, str | None):
            files = await file_parts(output, self.client, self.info.tenant, self.base_url)
            artifacts.append(Artifact(artifact_id=_OUTPUT, name=_OUTPUT, parts=[data_part(output), *files]))
        return artifacts

    async def updates(self, shown: TaskStatus, *, with_text: bool) -> AsyncGenerator[Update | None]:
        """Follow the run until its status is final. `shown` is the status that the caller has.

        None comes every few seconds, so that a reader can see whether its caller is still there.
        """
        reply = _StreamedReply(self.workflow.reply_source if with_text else None)
        read_at = time.monotonic()
        async with aclosing(self.client.inspector.stream(self.info.id, None).batches(_STATUS_SECONDS)) as batches:
            async for events in batches:
                has_begun = shown.state == TaskState.TASK_STATE_SUBMITTED and events
                is_due = time.monotonic() - read_at > _STATUS_SECONDS / 2
                status = shown
                if has_begun or is_due or any(event.type.startswith(_STATUS_EVENTS) for event in events):
                    await self.refresh()
                    if self.info.status.ended:
                        break
                    status = await self.status()
                    read_at = time.monotonic()
                    yield None
                if is_final(status):
                    break
                if status != shown:
                    shown = status
                    yield self._status_update(status)
                if piece := reply.next_piece(events):
                    yield self._artifact_update(_reply_artifact(piece.text), append=piece.appends)
            else:
                self.info = await self.client.inspector.wait(self.info.id)
        if self.info.status.ended:
            status = await self.status()
        artifacts = await self.artifacts() if with_text else []
        if reply.is_shown and not artifacts:
            yield self._artifact_update(_reply_artifact(""))
        for artifact in artifacts:  # Each is sent whole, so the caller ends up with what GetTask shows.
            yield self._artifact_update(artifact, last_chunk=True)
        yield self._status_update(status)

    def _status_update(self, status: TaskStatus) -> Update:
        return TaskStatusUpdateEvent(task_id=self.info.id, context_id=self.context_id, status=status)

    def _artifact_update(self, artifact: Artifact, *, append: bool = False, last_chunk: bool = False) -> Update:
        return TaskArtifactUpdateEvent(
            task_id=self.info.id, context_id=self.context_id, artifact=artifact, append=append, last_chunk=last_chunk
        )


def _reply_artifact(text: str) -> Artifact:
    return Artifact(artifact_id=_REPLY, name=_REPLY, parts=[text_part(text)])


class _Piece(NamedTuple):
    text: str
    appends: bool
    """Whether the text adds to the artifact. Otherwise it replaces it."""


class _StreamedReply:
    """Follows the reply's text. An artifact can be replaced, so no text is held back in case of a reset."""

    def __init__(self, source: ReplySource | None) -> None:
        self._source = source and source.model_copy(update={"may_be_preamble": False})
        self._text = ReplyText(self._source)
        self.is_shown = False
        """Whether the caller has any text."""

    def next_piece(self, events: list[StreamEvent]) -> _Piece | None:
        for event in events:
            if event.type == "reset" and self._source and event.path == self._source.path:
                self._text = ReplyText(self._source)
            self._text.apply(event)
        appends = bool(self._text.sent)
        text = self._text.take()
        must_clear = self.is_shown and not appends
        self.is_shown = bool(self._text.sent)
        return _Piece(text, appends) if text or must_clear else None
