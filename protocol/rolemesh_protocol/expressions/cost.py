"""This module bounds what one expression may cost, because expressions run inside the leader's loop.

Work is counted and never timed, so the same data always gives the same result or the same error.
"""

from collections import Counter
from collections.abc import Iterable
from contextvars import ContextVar

from rolemesh_protocol.bounds import MAX_PAYLOAD_BYTES, MIB
from rolemesh_protocol.errors import TooLarge

MAX_WORK = 10_000_000
"""The units of work that one expression may use, which take under a second. A unit copies about eight characters."""

MAX_DIGITS = 4_000
"""The most digits in an integer that an expression computes."""

ITEM = 4
"""The work of visiting one item of a list or object."""

CALL = 16
"""The work of calling a filter, test or method, apart from that on its arguments."""

work_left: ContextVar[list[int]] = ContextVar("work_left")


def spend(work: int) -> None:
    left = work_left.get()
    left[0] -= work
    if left[0] < 0:
        raise TooLarge("it is too much work for an expression. Do it in a role instead")


def check_size(size: int) -> None:
    if size > MAX_PAYLOAD_BYTES:
        raise TooLarge(f"it makes a value larger than {MAX_PAYLOAD_BYTES // MIB} MiB")


def allocate(size: int) -> None:
    """Account for a value of this many characters, before making it."""
    check_size(size)
    spend(max(size, 0) // 8)


def check_bits(bits: float) -> None:
    if bits > MAX_DIGITS * 3.322:
        raise TooLarge(f"it makes a number of more than {MAX_DIGITS:,} digits")


def spend_on_hashing(keys: Iterable[object]) -> None:
    """Charge for hash collisions. Long integers can share a hash, and a set of those takes quadratic time to build."""
    hashes = {hex(key): hash(key) for key in keys if isinstance(key, int) and key.bit_length() > 60}
    spend(sum(count * count for count in Counter(hashes.values()).values()))
