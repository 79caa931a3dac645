"""This module decides which text of one run readers see, as its history events and its workers' updates come in.

A task's streamed text stays only if its worker sent all of it, and the task then succeeded. A task that succeeded
otherwise gets its output as its text. That one rule covers guards, the cache, and text that the store no longer has.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate

from rolemesh.client.inspection.events import read_guards
from rolemesh.client.inspection.streaming.shown import ShownText, TextChange
from rolemesh.client.reads import through_outage
from rolemesh_broker.store.client.store import ClientStore
from rolemesh_protocol import ids, jsonvalue
from rolemesh_protocol.mesh.guarded_text import GuardedText
from rolemesh_protocol.runs import history
from rolemesh_protocol.runs.paths import parent_path, step_of
from rolemesh_protocol.runs.states import NodeState, PatternState, Status, TaskState, decode_state
from rolemesh_protocol.runs.text_updates import TextUpdate

_CANDIDATES = ("draft", "edit", "vote")
"""These begin the keys of the tasks whose output a review or a vote may adopt."""


@dataclass(frozen=True, slots=True)
class _Place:
    """A place says where one task's text goes, and what it has to pass."""

    path: str
    """This is the task's own path, but all drafts of a review share the review's."""
    role: str
    contest: str | None
    """The path of the review or vote that decides whether the text stays."""
    private: bool
    """Whether the text may hold what has yet to pass, and is never checked itself, as a reviewer's is."""


@dataclass(slots=True)
class _Unsettled:
    """These are the answers at one path, while they may still be discarded."""

    numbers: set[int] = field(default_factory=set)
    offer: str = ""
    current: dict[int, int] = field(default_factory=dict)
    """The answers that `offer` has written with no gap, and how often each had been reset."""
    complete: bool = False


class RunText:
    """This class follows the text of one run's own tasks. `prefix` is the path of a child run, with a slash."""

    def __init__(
        self, store: ClientStore, run_id: str, prefix: str, shown: ShownText, emit: Callable[[TextChange], None]
    ) -> None:
        self._store = store
        self._run_id = run_id
        self._prefix = prefix
        self._shown = shown
        self._emit = emit
        self._tasks: dict[str, str] = {}
        """The path of each task that has not succeeded, by the task's id."""
        self._ready: dict[str, history.TaskReady] = {}
        self._places: dict[str, _Place | None] = {}
        self._drafts: dict[str, bool] = {}
        """For each task whose worker has sent an update, whether its text is shown before it has passed."""
        self._unsettled: dict[str, _Unsettled] = {}
        self._contests: set[str] = set()
        """The reviews and votes with a task that streams."""
        self._guarded: GuardedText | None = None
        self.is_private = False
        """Whether a handler started this run, and has yet to pass checks of its own on what it makes of the output."""

    async def on_update(self, update: TextUpdate) -> None:
        path = self._tasks.get(ids.task_of(update.offer))
        if path is None:
            return
        # No review or delegating task is above a step's own task, so its first text need not wait for a read.
        place = await self._place(path) if "/" in path else _Place(path, self._ready[path].role, None, self.is_private)
        if place is None:
            return
        self._drafts[path] = update.drafts
        if (place.private or place.contest) and not update.drafts:
            return
        answers = self._unsettled.setdefault(place.path, _Unsettled())
        if answers.offer != update.offer:
            answers.offer = update.offer
            answers.current.clear()
        for number, resets, position, text in update.pieces:
            answer = self._answer_path(place.path, number)
            if position == 0:
                answers.numbers.add(number)
                answers.current[number] = resets
                self._set(answer, text)
            elif resets != answers.current.get(number) or position != self._shown.length(answer):
                answers.current.pop(number, None)
            elif text:
                self._emit(TextChange(answer, text))
        answers.complete = update.final and len(answers.current) == len(update.pieces)

    async def on_event(self, event: history.HistoryEvent) -> None:
        match event:
            case history.TaskReady():
                await self._on_ready(event)
            case history.AttemptSucceeded() | history.CacheHit():
                await self._on_succeeded(event.path)
            case history.AttemptSuspended():
                pass  # The attempt goes on, and its journal gives it the same text again.
            case history.AttemptEnded():
                self._discard(place.path if (place := self._places.get(event.path)) else event.path)
            case history.ReviewEnded(passed=True) if event.path in self._contests:
                await self._settle(event.path, event.path)
                del self._unsettled[event.path]
            case history.VoteEnded() if event.path in self._contests:
                self.discard_below(event.path)
                await self._settle(event.path, event.path)
                del self._unsettled[event.path]
            case history.StepEnded() | history.ReviewEnded():
                self.discard_below(event.path)
            case history.RunEnded():
                self.discard_below("")

    def discard_below(self, path: str) -> None:
        """Discard the text at and below this path, unless it is settled."""
        for each in [each for each in self._unsettled if not path or f"{each}/".startswith(f"{path}/")]:
            self._discard(each)

    async def _on_ready(self, event: history.TaskReady) -> None:
        self._tasks[event.task] = event.path
        self._ready[event.path] = event
        self._places.pop(event.path, None)
        self._discard(event.path)  # A resumed run may have made the task anew.
        if parent_path(event.path) in self._contests and (place := await self._place(event.path)):
            self._discard(place.path)  # A revision replaces the draft before it.

    async def _on_succeeded(self, path: str) -> None:
        if (ready := self._ready.pop(path, None)) is None:
            return
        self._tasks.pop(ready.task, None)
        drafts = self._drafts.pop(path, None)
        if drafts is None and not (await self._read_guards()).may_stream(step_of(path), ready.role):
            return
        place = await self._place(path)
        self._places.pop(path)
        if place is None:
            return
        if drafts is None:  # No worker's text has come, so the role's setting decides.
            streams = (await self._read_guards()).streams
            if place.role not in streams:
                return
            drafts = streams[place.role] == "drafts"
        if place.contest:
            self._contests.add(place.contest)
        if drafts or not (place.private or place.contest):
            await self._settle(place.path, path)
            if not place.contest:
                del self._unsettled[place.path]

    async def _settle(self, path: str, source: str) -> None:
        """Keep the path's answers if they are complete. Otherwise, replace them by the output of the node `source`."""
        answers = self._unsettled.setdefault(path, _Unsettled())
        kept = set(answers.current) if answers.complete else {1}
        for number in sorted(answers.numbers - kept):
            self._set(self._answer_path(path, number), "")
        answers.numbers = kept
        if not answers.complete:
            self._set(self._answer_path(path, 1), await self._output_text(source))

    async def _output_text(self, path: str) -> str:
        state = await self._state(path)
        if state is None or state.status is not Status.SUCCEEDED:
            return ""
        (output,) = await through_outage(partial(self._store.values, [(self._run_id, state.output)]))
        return jsonvalue.as_text(output)

    def _discard(self, path: str) -> None:
        """The first answer is always reset, so that the path is known even if the store has lost its text."""
        for number in sorted(self._unsettled.pop(path, _Unsettled()).numbers | {1}):
            self._emit(TextChange(self._answer_path(path, number), ""))

    def _set(self, answer: str, text: str) -> None:
        for change in self._shown.changes_to(answer, text):
            self._emit(change)

    def _answer_path(self, path: str, number: int) -> str:
        return f"{self._prefix}{path}" if number == 1 else f"{self._prefix}{path}#{number}"

    async def _place(self, path: str) -> _Place | None:
        """Return None if the task has since left the run."""
        if path not in self._places:
            self._places[path] = await self._read_place(path)
        return self._places[path]

    async def _read_place(self, path: str) -> _Place | None:
        states = {each: await self._state(each) for each in accumulate(path.split("/"), "{}/{}".format)}
        tasks = {each: state for each, state in states.items() if isinstance(state, TaskState)}
        if path not in tasks:
            return None
        roles = [task.role for task in tasks.values()]
        is_delegate = len(tasks) > 1
        private = is_delegate and (await self._read_guards()).hides_delegate(step_of(path), roles)
        if self.is_private:
            return _Place(path, roles[-1], None, private=True)
        above = parent_path(next(iter(tasks)))
        pattern = states.get(above)
        if not (isinstance(pattern, PatternState) and pattern.kind in ("review", "vote")):
            return _Place(path, roles[-1], None, private)
        if is_delegate or not path.rpartition("/")[2].startswith(_CANDIDATES):
            return _Place(path, roles[-1], None, private=True)
        return _Place(above if pattern.kind == "review" else path, roles[-1], above, private=False)

    async def hides_child(self, path: str) -> bool:
        """Whether the text of the child run at this path is private, as that of a delegate in its place would be."""
        states = [await self._state(each) for each in accumulate(path.split("/"), "{}/{}".format)]
        roles = [state.role for state in states if isinstance(state, TaskState)]
        if self.is_private or not roles:
            return self.is_private
        is_contested = any(isinstance(state, PatternState) and state.kind in ("review", "vote") for state in states)
        return is_contested or (await self._read_guards()).hides_delegate(step_of(path), [*roles, ""])

    async def _state(self, path: str) -> NodeState | None:
        stored = await through_outage(partial(self._store.node, self._run_id, path))
        return decode_state(stored) if stored else None

    async def _read_guards(self) -> GuardedText:
        if self._guarded is None:
            _, self._guarded = await through_outage(partial(read_guards, self._store, self._run_id))
        return self._guarded
