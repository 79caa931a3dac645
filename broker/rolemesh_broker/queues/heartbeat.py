"""This module tracks whether a queue's consumer is making progress, for the health probe."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class ConsumerHeartbeat:
    """A ConsumerHeartbeat holds the time of the consumer's last progress. Any thread may read it."""

    def __init__(self) -> None:
        self._at = time.monotonic()
        self._connecting = False

    def beat(self) -> None:
        """Record that the consumer has polled for messages, has no room for any, or has found the broker down."""
        self._at = time.monotonic()

    @contextmanager
    def connecting(self) -> Iterator[None]:
        """Suspend the check during one attempt to connect. Success is no beat, as a stuck consumer may reconnect."""
        self._connecting = True
        try:
            yield
        except Exception:
            self.beat()
            raise
        finally:
            self._connecting = False

    def stalled_for(self) -> float:
        """Return the seconds since a beat was due. Beats are normally up to two seconds apart."""
        return 0.0 if self._connecting else max(0.0, time.monotonic() - self._at - 2)
