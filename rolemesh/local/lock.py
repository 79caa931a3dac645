"""File locks, which the kernel releases however their holder ends.

fcntl is imported late, so that a platform without it is told so instead of failing on an import.
"""


def try_lock(fd: int, *, shared: bool = False) -> bool:
    import fcntl

    try:
        fcntl.flock(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def unlock(fd: int) -> None:
    """Unlike closing, this also takes the lock from any fork that shares the descriptor."""
    import fcntl

    fcntl.flock(fd, fcntl.LOCK_UN)
