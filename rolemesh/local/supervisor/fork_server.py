"""This program imports Rolemesh once, and then forks the orchestrator and the workers of the local stack.

A fork starts sooner than a new interpreter, and shares the imported code with the other forks. No user's code is
imported here, so each fork reads it afresh. The supervisor does not fork by itself, because it has threads.
"""

import gc
import os
import runpy
import signal
import sys
from multiprocessing.connection import Connection

from setproctitle import getproctitle, setproctitle

from rolemesh.local.folder import open_private
from rolemesh.local.programs import ROLEMESH_COMMAND
from rolemesh.local.supervisor.forks import Fork, Poll, Preload
from rolemesh.local.supervisor.preload import preload


def _serve(supervisor: Connection) -> Fork:
    """Answer the supervisor's requests. Only a new fork returns from here, with the request that it is to run."""
    signal.signal(signal.SIGCHLD, lambda *_: os.kill(os.getppid(), signal.SIGCHLD))  # This wakes the supervisor.
    while True:
        match request := supervisor.recv():
            case Preload(mesh_file, command_lines):
                preload(mesh_file, command_lines)
                gc.freeze()  # A collection in a fork would write to every object, and so copy the shared memory.
            case Poll(pid):
                ended, status = os.waitpid(pid, os.WNOHANG)
                supervisor.send(os.waitstatus_to_exitcode(status) if ended else None)
            case Fork():
                try:
                    pid = os.fork()
                except OSError as error:
                    supervisor.send(error)
                    continue
                if pid == 0:
                    return request
                os.setpgid(pid, request.group)
                supervisor.send(pid)


def _run(request: Fork) -> None:
    """Make this fork the process that the request's command line would have started."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for path, descriptor in ((request.stdout, 1), (request.stderr, 2)):
        with open_private(path) as log:
            os.dup2(log.fileno(), descriptor)
    os.environ.update(request.env)
    sys.orig_argv = request.argv
    sys.argv[1:] = request.argv[len(ROLEMESH_COMMAND) :]
    setproctitle(" ".join(request.argv))
    gc.enable()
    runpy.run_module("rolemesh", run_name="__main__", alter_sys=True)


def main(descriptor: str) -> None:
    gc.disable()
    getproctitle()  # The library has to find the command line before the environment changes.
    with Connection(int(descriptor)) as supervisor:
        request = _serve(supervisor)
    _run(request)


if __name__ == "__main__":
    main(*sys.argv[1:])
