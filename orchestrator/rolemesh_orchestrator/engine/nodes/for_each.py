"""A `for_each` runs one child for each item, a bounded number at once, and keeps the outputs in the items' order."""

import math
from collections import deque
from dataclasses import dataclass
from typing import Any

from rolemesh_orchestrator.engine.nodes.group import Group
from rolemesh_orchestrator.engine.tree import Node, NodeFactory, Scope
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.bounds import MAX_PAYLOAD_BYTES, MAX_TASKS, MIB
from rolemesh_protocol.errors import Code, ExpressionError, RolemeshError, TooLarge
from rolemesh_protocol.expressions import Template
from rolemesh_protocol.messages.result import Failure
from rolemesh_protocol.runs.states import ForEachState, Status
from rolemesh_protocol.runs.step_views import handled_failure


@dataclass(frozen=True)
class ForEachSpec:
    """The settings of a `for_each`. `build` makes the node for one item."""

    items: Template
    build: NodeFactory
    max_parallel: int
    batch_size: int | None
    max_failures: int | None


class ForEach(Group[ForEachState]):
    """The node for a `for_each`. With `batch_size`, each child takes a list of items."""

    def __init__(self, spec: ForEachSpec) -> None:
        super().__init__(ForEachState(kind="map"))
        self._spec = spec
        self._pending: deque[str] = deque()
        self._active = 0
        self._failures = 0
        self._outputs: list[Any] = []
        """The outputs gathered so far. Gathering starts once every item has ended."""
        self._output_bytes = 0

    def build(self, key: str) -> Node[Any]:
        return self._spec.build()

    def _count(self) -> int:
        items = self.run.values.get(self.state.items) or ()
        return math.ceil(len(items) / (self._spec.batch_size or 1))

    def recount(self) -> None:
        self._outputs = []
        self._output_bytes = 0
        children = self.children
        self._active = sum(not child.ended for child in children.values())
        self._failures = sum(handled_failure(child.state) is not None for child in children.values())
        self._pending = deque(
            key
            for key in map(str, range(self._count()))
            if key not in children or children[key].state.status in (Status.FAILED, Status.CANCELLED)
        )

    def start(self) -> None:
        if self.state.error and self.state.error.code == Code.TOO_MANY_FAILURES:
            for child in self.children.values():
                if handled_failure(child.state):
                    child.set_status(Status.CANCELLED)
        self.begin()
        try:
            self.state.items = self.state.items or self.run.values.put(self._render_items())
        except RolemeshError as error:
            self.fail(error)
            return
        self.recount()
        self.advance()

    def _render_items(self) -> list[Any]:
        items = self._spec.items.render(self.scope())
        if not isinstance(items, list):
            raise ExpressionError(f"for_each needs a list, and got {jsonvalue.dumps(items).decode():.80}")
        if len(items) > MAX_TASKS * (self._spec.batch_size or 1):
            raise TooLarge(
                f"for_each has {len(items):,} items, and a run may have {MAX_TASKS:,} tasks. "
                "Use batch_size, or split the work over several runs"
            )
        return items

    def on_child_ended(self, child: Node[Any]) -> None:
        self._active -= 1
        if child.state.status is Status.FAILED:
            error = child.state.error
            self.fail_fast(Failure(code=error.code, message=f"item {child.key}: {error.message}", step=self.step))
        elif error := handled_failure(child.state):
            self._failures += 1
            allowed = self._spec.max_failures
            if allowed is not None and self._failures > allowed:
                message = (
                    f"{self._failures} items failed, and max_failures is {allowed}. "
                    f"The last was item {child.key}: {error.message}"
                )
                self.fail_fast(Failure(code=Code.TOO_MANY_FAILURES, message=message, step=self.step))
        self.advance()

    def _can_start_item(self) -> bool:
        return bool(self._pending) and self._active < self._spec.max_parallel and not self.state.halt

    def has_work(self) -> bool:
        return self._can_start_item() or not self._active

    def advance(self) -> None:
        while self._can_start_item():
            if not self.may_continue():
                return
            self._active += 1
            self.start_child(self._pending.popleft())
        if self._active:
            return
        if self.state.error or self._pending:
            self.end_halted()
            return
        try:
            self._gather()
        except RolemeshError as error:
            self.fail(error)

    def _gather(self) -> None:
        """Collect the items' outputs, over as many time slices as that takes, and then end."""
        values = self.run.values
        for index in range(len(self._outputs), self._count()):
            item = self.children[str(index)].state
            if item.status is not Status.SUCCEEDED:
                self.end_halted()
                return
            if not self.may_continue():
                return
            self._output_bytes += len(values.encoded[item.output]) if item.output else 0
            if self._output_bytes > MAX_PAYLOAD_BYTES:
                raise TooLarge(
                    f"the outputs of the first {index + 1:,} items pass the limit of {MAX_PAYLOAD_BYTES // MIB} MiB "
                    "for one value. Store them elsewhere and return their addresses"
                )
            self._outputs.append(values.get(item.output))
            values.get(item.notes)  # Decode the notes now, because `view` needs them all and cannot pause.
        if self.may_continue():
            self.succeed(values.put(self._outputs))

    def scope_of(self, key: str) -> Scope:
        items = self.run.values.get(self.state.items)
        index = int(key)
        size = self._spec.batch_size
        item = items[index * size : (index + 1) * size] if size else items[index]
        return {**self.scope(), "item": item, "index": index}
