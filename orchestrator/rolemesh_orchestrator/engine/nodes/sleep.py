"""A sleep is a timer and nothing else. It serves both the `sleep` step and `ctx.sleep`."""

from collections.abc import Callable
from typing import Any

from rolemesh_orchestrator.engine.tree import Node
from rolemesh_protocol.duration import format_duration, wake_time
from rolemesh_protocol.errors import InvalidInput, RolemeshError
from rolemesh_protocol.expressions import Template
from rolemesh_protocol.runs import history
from rolemesh_protocol.runs.states import SleepState, Status

SHORT_SLEEP = 60.0
"""A run keeps its place in its thread through a sleep of up to this many seconds."""


def wake_time_of_step(written: Template, node: Node[Any]) -> float:
    try:
        return wake_time(written.render(node.scope()), node.run.now)
    except ValueError as error:
        raise InvalidInput(f"sleep: {error}") from None


def mark_asleep(node: Node[Any], seconds: float) -> None:
    """A run that waits lets its thread's next run start, so in a thread a short sleep counts as work."""
    is_busy = bool(node.run.head.thread) and seconds <= SHORT_SLEEP
    node.run.set_activity(node.path, busy=is_busy, waiting=not is_busy)


class Sleep(Node[SleepState]):
    """The node for a sleep. `until` gives its end when it first starts, and a resumed run keeps that time."""

    def __init__(self, until: Callable[[Node[Any]], float] | None) -> None:
        super().__init__(SleepState(kind="sleep"))
        self.until = until

    def on_restored(self) -> None:
        state = self.state
        if state.status is Status.WAITING and state.until is not None and state.started_at is not None:
            mark_asleep(self, state.until - state.started_at)

    def start(self) -> None:
        run, state = self.run, self.state
        self.begin(Status.WAITING)
        try:
            if state.until is None:
                assert self.until
                run.next_number()  # A sleep counts towards the bound on a run's size.
                state.until = self.until(self)
        except RolemeshError as error:
            self.fail(error)
            return
        self.on_restored()
        self.set_timer(max(state.until, run.now))
        run.mark_running()
        run.record(history.SleepStarted(self.path, round(state.until, 3)))
        if run.head.deadline is not None and run.now < run.head.deadline < state.until:
            late = format_duration(state.until - run.head.deadline)
            run.warn(f"step {self.step} sleeps until {late} after the run's deadline, which will end the run first")

    def on_timer(self) -> None:
        self.run.record(history.SleepEnded(self.path))
        self.succeed(None)

    def on_halt(self) -> None:
        self.end(Status.CANCELLED)

    def end(self, status: Status) -> None:
        self.run.set_activity(self.path)
        super().end(status)
