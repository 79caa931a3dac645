"""A run's history from any point on, with the text of each model reply and without what a guard has not passed."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable
from functools import lru_cache
from itertools import accumulate
from typing import Any

from rolemesh.client.views import to_datetime
from rolemesh.client.watcher import no_such_run
from rolemesh_broker.store.client.store import ClientStore
from rolemesh_protocol.mesh.definition import Definition
from rolemesh_protocol.mesh.guarded_text import WITHHELD, GuardedText
from rolemesh_protocol.runs.calls import JournalEntry
from rolemesh_protocol.runs.records import RunHead
from rolemesh_protocol.runs.states import NodeState, TaskState, decode_state

_POLL_SECONDS = 0.2
_FREE_TEXT = ("message", "reason", "dropped")
"""The fields of events that can quote a value: an error's message, a handover's reason, and why votes were dropped."""

_decode = lru_cache(maxsize=16)(Definition.decode)


def _mark(model: str, usage: dict[str, Any]) -> tuple[object, ...]:
    return model, usage.get("input_tokens"), usage.get("output_tokens")


def _step_of(event: dict[str, Any], head: RunHead) -> str | None:
    """A run's own error is that of one of its steps, which only the head names."""
    if path := event.get("path"):
        return str(path).partition("/")[0]
    return head.error.step if head.error and head.error.message == event.get("message") else None


class EventReader:
    """The history says that a model was called, and the journal what it said. One write stores both.

    They are paired by model, tokens and order. Drafts under review share a journal, so order is counted by journal.
    """

    def __init__(self, desk: ClientStore, run_id: str) -> None:
        self._desk, self._run_id = desk, run_id
        self._nodes: dict[str, NodeState] = {}
        self._calls: Counter[tuple[object, ...]] = Counter()
        self._read: tuple[str, list[JournalEntry]] = "", []

    async def _head(self) -> RunHead:
        (head,) = await self._desk.heads([self._run_id]) if self._run_id.isprintable() else [None]
        if head is None:
            raise no_such_run(self._run_id)
        return head

    async def is_over(self, after: int) -> bool:
        """Whether the run has ended, with no event past this one."""
        return (await self._head()).status.ended and not await self._desk.history(self._run_id, after)

    async def history(self, after: int) -> list[dict[str, Any]]:
        """The events so far, past the first `after`, without the replies' text."""
        events = await self._desk.history(self._run_id, after)
        quoting = [event for event in events if any(event.get(field) for field in _FREE_TEXT)]
        if not quoting:
            return events
        head = await self._head()
        guarded = await self._guarded(head)
        hides_errors = lru_cache(guarded.hides_errors)
        for event in quoting:
            is_handover = event["type"] == "handed_over"
            if guarded.hides_handover(head.thread) if is_handover else hides_errors(_step_of(event, head)):
                for field in event.keys() & _FREE_TEXT:
                    event[field] = [WITHHELD] * len(event[field]) if field == "dropped" else WITHHELD
                event["withheld"] = True
        return events

    async def _guarded(self, head: RunHead) -> GuardedText:
        """`head` must be newer than the events in question, because a run is pinned only as it begins."""
        stored = await self._desk.definition(head.definition) if head.definition else None
        if head.definition and stored is None:  # The run has just been deleted.
            raise no_such_run(self._run_id)
        pinned = _decode(stored) if stored else Definition(roles={}, workflows={})
        catalogue = await self._desk.catalogue()
        return GuardedText(pinned, head.workflow, catalogue.guards if catalogue else {})

    async def events(self, after: int, until: Callable[[], bool]) -> AsyncIterator[tuple[int, dict[str, Any]]]:
        """Numbered from 1. It ends with the run, or once it has caught up and `until` holds."""
        number = 0
        while True:
            head, self._read = await self._head(), ("", [])
            guarded = None
            for event in await self.history(number):
                number += 1
                if event["type"] == "model_call":
                    guarded = guarded or await self._guarded(await self._head())
                    event |= await self._reply(head, guarded, event, wanted=number > after)
                if number > after:
                    yield number, {"path": None, **event, "at": to_datetime(event["at"]).isoformat()}
            if head.status.ended or until():
                return
            await asyncio.sleep(_POLL_SECONDS)

    async def _reply(
        self, head: RunHead, guarded: GuardedText, event: dict[str, Any], *, wanted: bool
    ) -> dict[str, Any]:
        """The fields that a `model_call` gains."""
        path = event["path"]
        # With no `seconds`, the call was billed and no reply came.
        if event["seconds"] is None or not path or not (tasks := await self._tasks_down_to(path)):
            return {"text": None}
        key = tasks[-1].key
        mark = _mark(event["model"], event)
        earlier = self._calls[key, *mark]
        self._calls[key, *mark] += 1
        if not wanted:
            return {"text": None}
        if guarded.hides_replies(path.partition("/")[0], [task.role for task in tasks]):
            return {"text": None, "withheld": True}
        if self._read[0] != key:
            self._read = key, (await self._desk.journals([key]))[0]
        since = head.submitted_at if head.forked_from else 0  # A fork takes over its original's journals.
        replies = (entry.result for entry in self._read[1] if entry.kind == "model" and entry.at >= since)
        texts = [reply["text"] for reply in replies if _mark(reply["model"], reply["usage"] or {}) == mark]
        return {"text": texts[earlier] if earlier < len(texts) else None}

    async def _tasks_down_to(self, path: str) -> list[TaskState]:
        """The tasks that delegated down to the task at this path, and then that task. Empty if any node is gone."""
        states = []
        for each in accumulate(path.split("/"), lambda above, key: f"{above}/{key}"):
            if each not in self._nodes:
                if (stored := await self._desk.node(self._run_id, each)) is None:
                    return []
                self._nodes[each] = decode_state(stored)
            states.append(self._nodes[each])
        return [state for state in states if isinstance(state, TaskState)]
