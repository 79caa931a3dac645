"""Proof that a consumer is consuming."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class ConsumerHeartbeat:
    """The consumer's thread writes it, and any thread may read it."""

    def __init__(self) -> None:
        self._at = time.monotonic()
        self._connecting = False

    def heartbeat_interval(self) -> None:
        """The consumer is asking for messages, has no room for any, or has found the broker down."""
        self._at = time.monotonic()

    @contextmanager
    def connecting(self) -> Iterator[None]:
        """Around one try, which has a timeout. Connecting again and again with success proves nothing."""
        self._connecting = True
        try:
            yield
        except Exception:
            self.heartbeat_interval()
            raise
        finally:
            self._connecting = False

    def stalled_for(self) -> float:
        """Beats are up to two seconds apart."""
        return 0.0 if self._connecting else max(0.0, time.monotonic() - self._at - 2)
