"""A time slice limits how much of one batch a root run and its child runs may use together."""

import time
from math import inf

from rolemesh_protocol.bounds import SLICE_BYTES, SLICE_SECONDS

_LONG_SECONDS = 0.1
_BYTES_PER_SECOND = 8 * SLICE_BYTES
_LONGEST_REST = 0.3


class TimeSlice:
    """A time slice counts the seconds and bytes that one run's jobs have used in the current batch."""

    __slots__ = ("_ends_at", "_left", "cancellation_waits", "used_up", "written")

    def __init__(self) -> None:
        self._left = SLICE_SECONDS
        self._ends_at = inf
        self.used_up = False
        self.written = 0
        """The bytes that the run's jobs have added to the commit."""
        self.cancellation_waits = False
        """A cancellation waits behind the current job, so the engine should put off all that it can."""

    def start(self) -> None:
        self._ends_at = time.monotonic() + self._left

    def stop(self, written: int) -> bool:
        """Charge the time since `start` and the bytes written, and return whether the slice is used up."""
        self._left = self._ends_at - time.monotonic()
        self.written += written
        self.used_up = self._left <= 0 or self.written >= SLICE_BYTES
        return self.used_up

    def is_over(self, more_bytes: int = 0) -> bool:
        """Return whether the current job has used up the slice. Call this between `start` and `stop`."""
        return time.monotonic() >= self._ends_at or self.written + more_bytes >= SLICE_BYTES

    def engine_must_pause(self, more_bytes: int) -> bool:
        return self.cancellation_waits or self.is_over(more_bytes)

    @property
    def rest(self) -> float:
        """The seconds that the run has to wait for its next slice.

        The work on one expression or one large value cannot be split, and can overrun the slice. Other runs need
        several batches to finish a step, and without this rest they would wait for such an overrun in each of them.
        """
        overrun = -self._left if -self._left > _LONG_SECONDS else 0
        return min(_LONGEST_REST, max(overrun, (self.written - SLICE_BYTES / 2) / _BYTES_PER_SECOND))
