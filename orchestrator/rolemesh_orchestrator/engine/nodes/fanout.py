"""`for_each`: one child for each item, a bounded number at once, outputs in the order of the items."""

from collections import deque
from dataclasses import dataclass
from typing import Any

from rolemesh_orchestrator.engine.nodes.base import Build, Node, Scope
from rolemesh_orchestrator.engine.nodes.recover import Recover
from rolemesh_orchestrator.engine.state import MapState, Status
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.bounds import MAX_TASKS
from rolemesh_protocol.errors import Code, ExpressionError, RolemeshError, TooLarge
from rolemesh_protocol.expressions import Template
from rolemesh_protocol.messages.result import Failure


@dataclass(frozen=True)
class MapSpec:
    items: Template
    build: Build
    max_parallel: int
    batch_size: int | None
    max_failures: int | None


def _handled(child: Node[Any]) -> Failure | None:
    """The failure that `on_error` dealt with for this item."""
    succeeded = child.state.status is Status.SUCCEEDED
    return child.state.handled if succeeded and isinstance(child, Recover) else None


class Map(Node[MapState]):
    def __init__(self, spec: MapSpec) -> None:
        super().__init__(MapState(kind="map"))
        self._spec = spec
        self._pending: deque[str] = deque()
        self._active = 0
        self._failures = 0

    def build(self, key: str) -> Node[Any]:
        return self._spec.build()

    def _keys(self) -> list[str]:
        items = self.run.values.get(self.state.items) or ()
        return [str(index) for index in range(-(-len(items) // (self._spec.batch_size or 1)))]

    def restored(self) -> None:
        if self.ended:
            return
        children = self.children
        self._active = sum(not child.ended for child in children.values())
        self._failures = sum(_handled(child) is not None for child in children.values())
        self._pending = deque(
            key
            for key in self._keys()
            if key not in children or children[key].state.status in (Status.FAILED, Status.CANCELLED)
        )

    def start(self) -> None:
        if self.state.error and self.state.error.code == Code.TOO_MANY_FAILURES:
            for child in filter(_handled, self.children.values()):
                child.move(Status.CANCELLED)
        self.begin()
        try:
            self.state.items = self.state.items or self.run.values.put(self._render_items())
        except RolemeshError as error:
            self.fail(error)
            return
        self.restored()
        self._advance()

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

    def child_ended(self, child: Node[Any]) -> None:
        self._active -= 1
        if child.state.status is Status.FAILED:
            error = child.state.error
            self.doom(Failure(code=error.code, message=f"item {child.key}: {error.message}", step=self.step))
        elif error := _handled(child):
            self._failures += 1
            allowed = self._spec.max_failures
            if allowed is not None and self._failures > allowed:
                message = (
                    f"{self._failures} items failed, and max_failures is {allowed}. "
                    f"The last was item {child.key}: {error.message}"
                )
                self.doom(Failure(code=Code.TOO_MANY_FAILURES, message=message, step=self.step))
        self._advance()

    def _advance(self) -> None:
        while self._pending and self._active < self._spec.max_parallel and not self.state.halt:
            self._active += 1
            self.launch(self._pending.popleft())
        if self._active:
            return
        items = [self.children.get(key) for key in self._keys()]
        outputs = [item.state.output for item in items if item and item.state.status is Status.SUCCEEDED]
        if self.state.error or len(outputs) < len(items):
            self.end_halted()
            return
        try:
            self.succeed(self.run.values.put([self.run.values.get(output) for output in outputs]))
        except RolemeshError as error:
            self.fail(error)

    def scope_of(self, key: str) -> Scope:
        items, index, size = self.run.values.get(self.state.items), int(key), self._spec.batch_size
        item = items[index * size : (index + 1) * size] if size else items[index]
        return {**self.scope(), "item": item, "index": index}

    def view(self) -> dict[str, Any]:
        views = [self.children[key].view() for key in self._keys()]
        confidences = (view["confidence"] for view in views if view["confidence"] is not None)
        return super().view() | {
            "confidence": min(confidences, default=None),
            "evidence": [item for view in views for item in view["evidence"]],
            "handoff": [view["handoff"] for view in views],
            "stale": any(view["stale"] for view in views),
            "errors": [{"index": index, **error} for index, view in enumerate(views) for error in view["errors"]],
        }
