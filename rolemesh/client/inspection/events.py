"""This module reads a run's history for users. It adds each model reply's text, and withholds guarded text."""

from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any

from rolemesh.client.reads import no_such_run, read_definition, read_head, through_outage
from rolemesh.client.views import to_datetime
from rolemesh_broker.store.client.store import ClientStore
from rolemesh_protocol.mesh.definition import Definition
from rolemesh_protocol.mesh.guarded_text import WITHHELD, GuardedText
from rolemesh_protocol.runs import history
from rolemesh_protocol.runs.calls import JournalEntry
from rolemesh_protocol.runs.paths import step_of
from rolemesh_protocol.runs.records import RunHead
from rolemesh_protocol.runs.states import NodeState, TaskState, decode_state

_EVENTS_AT_ONCE = 100
_FREE_TEXT = ("message", "reason", "dropped")
"""These fields of events can quote a value: an error's message, a handover's reason, and why votes were dropped."""


class EventReader:
    """Reads one run's history events as the JSON objects that users get.

    A `model_call` event does not hold the reply. Its `call` is the number of the journal entry that does. Version
    0.1.0 stored no such number, so its events are paired with the journal's replies by model, tokens and order.
    """

    def __init__(self, store: ClientStore, run_id: str) -> None:
        self._store = store
        self._run_id = run_id
        self._states: dict[str, NodeState] = {}
        self._calls_seen: Counter[tuple[object, ...]] = Counter()
        """The number of calls so far, by journal, model and tokens. Several tasks may share one journal."""
        self._last_journal: dict[str, list[JournalEntry]] = {}
        """The journal that was read last, by its key. It is dropped whenever newer events are read."""

    async def is_over(self, after: int) -> bool:
        """Whether the run has ended, and has no more than `after` events."""
        head = await read_head(self._store, self._run_id)
        # From the start, the last event alone shows whether there are any, so a long history is not read twice.
        return head.status.ended and not await self._store.history(self._run_id, after or -1)

    async def read(self, after: int) -> list[dict[str, Any]]:
        """Return the events so far, except for the first `after`, and without the text of replies."""
        return await self.without_guarded_text(await self._store.history(self._run_id, after))

    async def without_guarded_text(self, events: list[dict[str, Any]]) -> list[dict[str, Any]]:
        quoting = [stored for stored in events if any(stored.get(field) for field in _FREE_TEXT)]
        if not quoting:
            return events
        head, guarded = await read_guards(self._store, self._run_id)
        hides_errors = lru_cache(guarded.hides_errors)
        for stored in quoting:
            event = history.parse(stored)
            is_handover = isinstance(event, history.HandedOver)
            if guarded.hides_handover(head.thread) if is_handover else hides_errors(_failed_step(event, head)):
                withhold(stored)
        return events

    async def batches(
        self, *, follow: bool, quiet_seconds: float | None = None
    ) -> AsyncGenerator[list[dict[str, Any]]]:
        """Yield the events so far, as `read` gives them. With `follow`, yield new ones too until the run ends.

        A list, which may be empty, comes every `quiet_seconds`.
        """
        if not follow:
            await read_head(self._store, self._run_id)
            yield await self.read(0)
            return
        seen = 0
        with self._store.followers.follow(self._run_id) as follower:
            while True:
                head = await through_outage(partial(read_head, self._store, self._run_id))
                events = await through_outage(partial(self.read, seen))
                seen += len(events)
                yield events
                if head.status.ended:
                    return
                while True:
                    changed, _ = await follower.wait(quiet_seconds)
                    if changed is None or self._run_id in changed:
                        break
                    yield []

    async def numbered(
        self, after: int, *, follow: bool, replies: bool, quiet_seconds: float
    ) -> AsyncGenerator[list[tuple[int, dict[str, Any]]]]:
        """Yield lists of the events past the first `after`, numbered from 1. `replies` adds the replies' text."""
        number = 0
        async with aclosing(self.batches(follow=follow, quiet_seconds=quiet_seconds)) as batches:
            async for events in batches:
                self._last_journal = {}
                guards = None
                ready = []
                for stored in events:
                    number += 1
                    event = history.parse(stored)
                    if replies and isinstance(event, history.ModelCall):
                        guards = guards or await read_guards(self._store, self._run_id)
                        stored |= await self._reply_fields(event, *guards, wanted=number > after)
                    if number > after:
                        ready.append((number, {"path": None, **stored, "at": to_datetime(event.at).isoformat()}))
                    if len(ready) == _EVENTS_AT_ONCE:
                        yield ready
                        ready = []
                yield ready

    async def _reply_fields(
        self, event: history.ModelCall, head: RunHead, guarded: GuardedText, *, wanted: bool
    ) -> dict[str, Any]:
        """Return the fields to add to a `model_call`. An event that is not `wanted` is only counted."""
        if event.seconds is None or not event.path or not (tasks := await self._tasks_down_to(event.path)):
            return {"text": None}  # No reply came, or the task has left the run.
        key = tasks[-1].key
        signature = (event.model, event.input_tokens, event.output_tokens)
        earlier = self._calls_seen[key, signature]
        self._calls_seen[key, signature] += 1
        if not wanted:
            return {"text": None}
        if guarded.hides_replies(step_of(event.path), [task.role for task in tasks]):
            return {"text": None, "withheld": True}
        if key not in self._last_journal:
            self._last_journal = {key: await self._store.journal(self._run_id, key)}
        replies = [entry for entry in self._last_journal[key] if entry.kind == "model"]
        if event.call is not None:
            matches = [entry for entry in replies if entry.number == event.call]
        else:
            since = head.submitted_at if head.forked_from else 0  # A fork takes over its original's journals.
            matches = [entry for entry in replies if entry.at >= since and _signature(entry) == signature][earlier:]
        return {"text": matches[0].result["text"] if matches else None}

    async def _tasks_down_to(self, path: str) -> list[TaskState]:
        """Return the tasks that delegated down to this path, and then its own task. Return none if a node is gone."""
        states = []
        for each in accumulate(path.split("/"), lambda above, key: f"{above}/{key}"):
            if each not in self._states:
                if (stored := await self._store.node(self._run_id, each)) is None:
                    return []
                self._states[each] = decode_state(stored)
            states.append(self._states[each])
        return [state for state in states if isinstance(state, TaskState)]


async def read_guards(store: ClientStore, run_id: str) -> tuple[RunHead, GuardedText]:
    """Call this after reading the events in question, because a run gets its definition only when it begins."""
    head = await read_head(store, run_id)
    definition = await read_definition(store, head)
    if head.definition and definition is None:  # The run has just been deleted.
        raise no_such_run(run_id)
    catalogue = await store.catalogue()
    definition = definition or Definition(roles={}, workflows={})
    if catalogue is None:
        return head, GuardedText(definition, head.workflow, {})
    return head, GuardedText(definition, head.workflow, catalogue.guards, catalogue.streams, catalogue.evidence)


def withhold(stored: dict[str, Any]) -> None:
    """Replace the fields of a stored event that can quote a value."""
    for field in stored.keys() & _FREE_TEXT:
        stored[field] = [WITHHELD] * len(stored[field]) if field == "dropped" else WITHHELD
    stored["withheld"] = True


def _signature(reply: JournalEntry) -> tuple[object, ...]:
    usage = reply.result["usage"] or {}
    return reply.result["model"], usage.get("input_tokens"), usage.get("output_tokens")


def _failed_step(event: history.HistoryEvent, head: RunHead) -> str | None:
    """Return the step that an event's error came from. For the run's own error, only the head names the step."""
    if path := history.path_of(event):
        return step_of(path)
    if isinstance(event, history.RunEnded) and head.error and head.error.message == event.message:
        return head.error.step
    return None
