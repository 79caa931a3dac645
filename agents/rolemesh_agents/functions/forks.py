"""This module stops a child of `os.fork()` from returning out of a user's function into its copy of the worker."""

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn


@contextmanager
def ending_forks() -> Iterator[None]:
    """A process that is forked inside this block exits at the block's end, with the status that a script would have."""
    pid = os.getpid()
    try:
        yield
    except BaseException as error:
        if os.getpid() == pid:
            raise
        if isinstance(error, SystemExit) and isinstance(error.code, int | None):
            _exit(error.code or 0)
        _exit(1, traceback.format_exc())
    if os.getpid() != pid:
        _exit(0)


def _exit(status: int, message: str = "") -> NoReturn:
    with suppress(OSError, ValueError):
        sys.stdout.flush()
        print(message, end="", file=sys.stderr, flush=True)
    os._exit(status)
