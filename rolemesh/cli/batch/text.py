"""This module prints a run's streamed text for `run --stream`. It goes to stderr, so stdout has only the output."""

import asyncio
import sys

from rolemesh.cli.output import escape_controls
from rolemesh.client.run import AsyncRun
from rolemesh.client.views import StreamEvent

_QUIET_SECONDS = 0.5
"""Text of other paths waits until the path that is being printed has been quiet for this long."""


class _TextPrinter:
    """Prints the text of one path at a time, under its name, so that tasks which run at once stay readable."""

    def __init__(self) -> None:
        self._path: str | None = None
        self._printed: set[str] = set()
        self._waiting: dict[str, str] = {}
        self._line_is_open = False
        self._timer: asyncio.TimerHandle | None = None

    def add(self, event: StreamEvent) -> None:
        path = event.path or ""
        if event.type == "delta":
            self._waiting[path] = self._waiting.get(path, "") + event.text
            if path == self._path or self._timer is None:
                self._print(path)
        elif event.type == "user_asked":
            self._write_line(f"[question for the user] {event.text}")
            self._path = None
        elif event.type == "reset":
            self._waiting.pop(path, None)
            if path in self._printed:
                self._printed.remove(path)
                self._write_line(f"[{path}: the text above is discarded]")
                self._path = None

    def close(self) -> None:
        while self._waiting:
            self._print_next_path()
        if self._timer:
            self._timer.cancel()
        self._end_line()

    def _print(self, path: str) -> None:
        if path != self._path:
            self._write_line(f"[{path}, continued]" if path in self._printed else f"[{path}]")
            self._path = path
            self._printed.add(path)
        self._write(self._waiting.pop(path))
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(_QUIET_SECONDS, self._print_next_path)

    def _print_next_path(self) -> None:
        if self._waiting:
            self._print(next(iter(self._waiting)))
        else:
            self._timer = None

    def _write_line(self, text: str) -> None:
        self._end_line()
        self._write(f"{text}\n")

    def _end_line(self) -> None:
        if self._line_is_open:
            self._write("\n")

    def _write(self, text: str) -> None:
        print(escape_controls(text), end="", file=sys.stderr, flush=True)
        self._line_is_open = not text.endswith("\n")


async def print_text(run: AsyncRun) -> None:
    """Print the run's text as it comes, until the run ends."""
    printer = _TextPrinter()
    try:
        async for event in run.stream():
            printer.add(event)
    finally:
        printer.close()
