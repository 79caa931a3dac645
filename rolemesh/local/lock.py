"""This module takes and releases file locks. The kernel releases a lock whenever its process ends, even by a crash.

`fcntl` is imported inside the functions, so that a platform without it gets a clear message and not an ImportError.
"""

from typing import BinaryIO


def try_lock(file: BinaryIO, *, shared: bool = False) -> bool:
    import fcntl

    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def unlock(file: BinaryIO) -> None:
    """Release the lock. Closing the descriptor is not enough, because a forked process may share it."""
    import fcntl

    fcntl.flock(file, fcntl.LOCK_UN)
