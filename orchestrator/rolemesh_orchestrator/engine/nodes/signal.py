"""A signal is sent to a run from outside. This module holds the node that waits for one, and delivers it.

A signal that no node waits for is kept in the run's head, and each is read once, oldest first.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rolemesh_orchestrator.engine.tree import Node, RunState
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.bounds import MAX_UNREAD_SIGNALS
from rolemesh_protocol.errors import Code, Conflict, InvalidInput, Overloaded, RolemeshError
from rolemesh_protocol.expressions import Template
from rolemesh_protocol.inbox.events import Signal
from rolemesh_protocol.messages.result import readable
from rolemesh_protocol.messages.waits import SignalWait
from rolemesh_protocol.runs import history
from rolemesh_protocol.runs.records import UnreadSignal
from rolemesh_protocol.runs.states import SignalState, Status
from rolemesh_protocol.signals import check_signal_name, signal_receipts
from rolemesh_protocol.validation.checker import input_checker

Schema = dict[str, Any]


@dataclass(frozen=True)
class WaitForSpec:
    """The settings of a `wait_for` step."""

    name: Template
    output_schema: Schema | None
    expires: float | None

    def wanted(self, node: Node[Any]) -> SignalWait:
        name = self.name.render(node.scope())
        name = check_signal_name(str(name) if type(name) is int else name)
        return SignalWait(name=name, output_schema=self.output_schema, expires_in=self.expires)


class WaitForSignal(Node[SignalState]):
    """The node for a `wait_for` step and for `ctx.wait_for`. `wanted` says what to wait for when it starts."""

    def __init__(self, wanted: Callable[[Node[Any]], SignalWait] | None) -> None:
        super().__init__(SignalState(kind="signal"))
        self.wanted = wanted

    def on_restored(self) -> None:
        if self.state.status is Status.WAITING:
            self._listen()
            if self._first_unread():
                self.pause()

    def _listen(self) -> None:
        self.run.listeners.setdefault(self.state.name, {})[self.path] = self
        self.run.set_activity(self.path, waiting=True)

    def start(self) -> None:
        assert self.wanted
        run, state = self.run, self.state
        self.begin(Status.WAITING)
        try:
            wanted = self.wanted(self)
            state.number = run.next_number()
            state.schema = run.values.put(wanted.output_schema) if wanted.output_schema else None
        except RolemeshError as error:
            self.fail(error)
            return
        state.name = wanted.name
        self._listen()
        self.set_timer(run.now + wanted.expires_in if wanted.expires_in else None)
        run.mark_running()
        run.record(history.SignalAwaited(self.path, state.name))
        self.proceed()

    def _first_unread(self) -> UnreadSignal | None:
        return next((each for each in self.run.head.signals if each.name == self.state.name), None)

    def proceed(self) -> None:
        """Read the oldest signal that came early. Its sender can no longer be told if it has the wrong shape."""
        run = self.run
        while not self.ended and (signal := self._first_unread()) and self.may_continue():
            unread = list(run.head.signals)
            unread.remove(signal)
            run.head.signals = tuple(unread)
            if problem := _problem(run.values.get(self.state.schema), run.values.get(signal.value)):
                run.record(history.SignalDropped(self.path, signal.name, signal.value, readable(problem)))
                run.warn(readable(f"step {self.step}: an early signal {signal.name} was dropped: {problem}"))
            else:
                self.read(signal.value)

    def read(self, digest: str) -> None:
        self.run.record(history.SignalRead(self.path, self.state.name))
        self.succeed(digest)

    def put_back(self) -> None:
        """Make the signal that this node has read the oldest unread one, because its handler never got it."""
        run, state = self.run, self.state
        assert state.output
        run.head.signals = (UnreadSignal(name=state.name, value=state.output), *run.head.signals)
        state.output = None
        self.set_status(Status.CANCELLED)
        for listener in list(run.listeners.get(state.name, {}).values()):
            listener.proceed()

    def on_timer(self) -> None:
        self.fail(RolemeshError(f"signal {self.state.name} did not come in time", code=Code.EXPIRED))

    def on_halt(self) -> None:
        self.end(Status.CANCELLED)

    def end(self, status: Status) -> None:
        self.run.listeners.get(self.state.name, {}).pop(self.path, None)
        self.run.set_activity(self.path)
        super().end(status)


def is_repeat(run: RunState, signal: Signal) -> bool:
    """Whether the run has had this signal before. Raises Conflict if its key came with another value."""
    receipts = signal_receipts(signal.name, signal.key, signal.value)
    key, key_and_value = (jsonvalue.digest(receipt) in run.values.encoded for receipt in receipts)
    if key and not key_and_value:
        raise Conflict(f"run {run.id} already has a signal {signal.name} with this idempotency key and another value")
    return key


def deliver(run: RunState, signal: Signal, declared: Sequence[Schema | None]) -> None:
    """Give the signal to the first waiting node that it fits, or else keep it.

    It has to fit one of the `declared` schemas, if there are any. If this raises, it has changed nothing.
    """
    _first_fit(signal, declared)
    waiting: dict[str | None, WaitForSignal] = {}
    for node in sorted(run.listeners.get(signal.name, {}).values(), key=lambda node: node.state.number):
        if isinstance(node, WaitForSignal) and node.path not in run.paused:  # A paused node has older signals to read.
            waiting.setdefault(node.state.schema, node)
    reader = _first_fit(signal, [run.values.get(schema) for schema in waiting])
    unread = run.head.signals
    if reader is None and len(unread) >= MAX_UNREAD_SIGNALS:
        names = ", ".join(sorted({each.name for each in unread})[:5])
        raise Overloaded(
            f"run {run.id} has {MAX_UNREAD_SIGNALS} unread signals ({names}). Send more once it reads them"
        )
    digest = run.values.put(signal.value)
    for receipt in signal_receipts(signal.name, signal.key, signal.value):
        run.values.put_record(receipt)
    if run.nodes:  # Otherwise the run's submission records it, because that comes first in the history.
        run.record(history.SignalReceived(signal.name, digest))
    if reader is not None:
        node = list(waiting.values())[reader]
        node.apply_pending_halt()
        if not node.ended:
            node.read(digest)
            return
    run.head.signals = (*unread, UnreadSignal(name=signal.name, value=digest))


def warn_of_unread(run: RunState) -> None:
    if names := sorted({each.name for each in run.head.signals}):
        run.warn(readable(f"the run ended without reading these signals: {', '.join(names)}"))


def _first_fit(signal: Signal, schemas: Sequence[Schema | None]) -> int | None:
    """The index of the first schema that the signal fits, or None if there are none. Raises if it fits none."""
    problems = []
    for index, schema in enumerate(schemas):
        if (problem := _problem(schema, signal.value)) is None:
            return index
        problems.append(problem)
    if problems:
        raise InvalidInput(f"signal {signal.name} has the wrong shape: {problems[0]}")
    return None


def _problem(schema: Schema | None, value: Any) -> str | None:
    try:
        if schema:
            input_checker(schema, "value")(value)
    except InvalidInput as error:
        return str(error)
    return None
