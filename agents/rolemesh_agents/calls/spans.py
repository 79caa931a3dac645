"""This module holds the process's tracer. Attempts, model calls and tool calls start their spans with it.

The spans follow OpenTelemetry's GenAI conventions. The broker package implements the two interfaces here.
"""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol


class OpenSpan(Protocol):
    """This is the interface of a span that has been started."""

    wants_content: bool

    def set(self, attributes: Mapping[str, Any]) -> None: ...

    def content(self, name: str, value: Any) -> None: ...

    def fail(self, code: str, message: str | None = None) -> None: ...

    def end(self, at: float | None = None) -> None: ...

    def current(self) -> AbstractContextManager[None]: ...


class Tracer(Protocol):
    """A tracer starts spans and exports them."""

    def start(
        self,
        name: str,
        attributes: Mapping[str, Any],
        *,
        own: str | None = None,
        parent: str | None = None,
        at: float | None = None,
        client: bool = False,
    ) -> OpenSpan: ...

    def share(self) -> None: ...

    def flush(self) -> None: ...


tracer: Tracer | None = None
"""It is None in a process that exports no traces."""
_open: set[OpenSpan] = set()


def use(new_tracer: Tracer | None) -> None:
    """Set the tracer. Call this after the handler's module is loaded, because that may set up OpenTelemetry itself."""
    global tracer
    tracer = new_tracer
    if tracer:
        tracer.share()


def finish() -> None:
    """Export all spans before the process ends, including those of handlers that would not stop."""
    for span in _open.copy():
        span.fail("abandoned")
        span.end()
    if tracer:
        tracer.flush()


@contextmanager
def activated(span: OpenSpan) -> Iterator[OpenSpan]:
    """Make the span the current one inside this block, and end it afterwards."""
    _open.add(span)
    try:
        with span.current():
            yield span
    except BaseException as error:
        span.fail(type(error).__name__)
        raise
    finally:
        _open.discard(span)
        span.end()
