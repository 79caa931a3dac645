"""A time slice: how much of one batch a submitted run and its child runs may use together."""

import time

from rolemesh_protocol.bounds import SLICE_BYTES, SLICE_SECONDS

_LONG_SECONDS = 0.1
_BYTES_PER_SECOND = 8 * SLICE_BYTES
_LONGEST_REST = 0.3


class TimeSlice:
    __slots__ = ("_ends_at", "_left", "starts_nothing", "used_up", "written")

    def __init__(self) -> None:
        self._left = SLICE_SECONDS
        self._ends_at = float("inf")
        self.used_up = False
        self.written = 0
        """Bytes that it has added to the commit."""
        self.starts_nothing = False
        """A cancellation waits behind the current job, so the engine should put off all that it can."""

    def start(self) -> None:
        self._ends_at = time.monotonic() + self._left

    def stop(self, written: int) -> bool:
        """Returns whether the slice is used up."""
        self._left = self._ends_at - time.monotonic()
        self.written += written
        self.used_up = self._left <= 0 or self.written >= SLICE_BYTES
        return self.used_up

    def is_over(self, more_bytes: int = 0) -> bool:
        """Between `start` and `stop`."""
        return time.monotonic() >= self._ends_at or self.written + more_bytes >= SLICE_BYTES

    def engine_must_pause(self, more_bytes: int) -> bool:
        return self.starts_nothing or self.is_over(more_bytes)

    @property
    def rest(self) -> float:
        """Seconds before the run's next slice.

        One expression or one large value cannot be split. Another run needs several batches to finish a step, and
        without this rest it would wait for such a piece of work in each of them.
        """
        overrun = -self._left if -self._left > _LONG_SECONDS else 0
        return min(_LONGEST_REST, max(overrun, (self.written - SLICE_BYTES / 2) / _BYTES_PER_SECOND))
