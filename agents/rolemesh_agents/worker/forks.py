"""This module prepares a worker for handlers that fork, for example through a multiprocessing pool."""

import os
import signal
import threading

from rolemesh_broker.process.process_group import kill_forks_on_exit


def prepare_for_forks() -> None:
    """Make each fork of this process obey signals as in a plain script, and end when this process does.

    A fork holds copies of the worker's sockets. Left alive, it would keep a dead worker's port and queue connection.
    """
    forking, worker = threading.local(), os.getpid()

    def block() -> None:
        # Python drops a signal that reaches the child before it runs any code, so the signal has to wait.
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGINT))
        forking.pid = os.getpid()

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def reset() -> None:
        if forking.pid == worker:  # A fork of a fork inherits the handlers that the user's code has set.
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.signal(signal.SIGINT, signal.default_int_handler)
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=reset)
    kill_forks_on_exit()
