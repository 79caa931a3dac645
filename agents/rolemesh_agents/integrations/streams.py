"""This module holds the stream that an agent's answer goes to."""

import asyncio
from typing import Any

from rolemesh_agents.models.text_stream import TextStream
from rolemesh_protocol.conversion.declared_type import ANY_JSON
from rolemesh_protocol.errors import InvalidInput
from rolemesh_protocol.jsonvalue import as_text


class AnswerStream:
    """This stream remembers its text, because an agent's output need not be the text of its last reply."""

    def __init__(self, readers: TextStream, worker_loop: asyncio.AbstractEventLoop) -> None:
        self._readers = readers
        self._worker_loop = worker_loop
        self._pieces: list[str] = []

    def write(self, text: str) -> None:
        self._pieces.append(text)
        self._readers.write(text)

    def reset(self) -> None:
        self._pieces.clear()
        self._readers.reset()

    def flush(self) -> None:
        self._readers.flush()

    def finish(self, output: Any) -> None:
        """Leave readers with the agent's output: its text, or else its JSON. It may be called on any event loop."""
        try:
            text = as_text(ANY_JSON.plain(output))
        except InvalidInput:
            text = ""
        if asyncio.get_running_loop() is self._worker_loop:
            self._show(text)
        else:
            self._worker_loop.call_soon_threadsafe(self._show, text)

    def _show(self, text: str) -> None:
        if "".join(self._pieces) != text:
            self.reset()
            self.write(text)
            self.flush()
