"""Reach a folder's supervisor, starting one if there is none."""

import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack

from rolemesh.local.channel import SupervisorChannel
from rolemesh.local.folder import StackFolder
from rolemesh.local.lock import try_lock
from rolemesh.local.logs import open_log
from rolemesh_protocol.errors import Unavailable

_PATIENCE_SECONDS = 30


def connect(folder: StackFolder) -> tuple[SupervisorChannel, bool]:
    """The channel, and whether the supervisor was already there. Hold the commands' lock first."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    with folder.address() as address, ExitStack() as files:
        files.callback(os.close, owner_lock := folder.open_owner_lock())
        while time.monotonic() < deadline:
            if try_lock(owner_lock):
                return _start_supervisor(folder, address, owner_lock), False
            try:
                return _dial(address), True
            except (FileNotFoundError, ConnectionError):
                time.sleep(0.01)  # a supervisor is about to start, or a killed one's Valkey to end
    raise Unavailable(
        f"A process holds {folder.path / 'owner.lock'}, but no supervisor answers. "
        f"End the processes listed in {folder.path / 'stack.json'} and try again"
    )


def _dial(address: str) -> SupervisorChannel:
    with ExitStack() as undo:
        connection = undo.enter_context(socket.socket(socket.AF_UNIX))
        connection.setblocking(True)
        connection.connect(address)
        channel = SupervisorChannel(connection)
        undo.pop_all()
    return channel


def _start_supervisor(folder: StackFolder, address: str, owner_lock: int) -> SupervisorChannel:
    """Listen on its behalf, so that commands can connect while it is still starting."""
    folder.socket.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as listener, ExitStack() as files:
        listener.bind(address)
        listener.listen(socket.SOMAXCONN)
        files.callback(os.close, log := open_log(folder.logs / "supervisor.log"))
        inherited = (owner_lock, listener.fileno())
        supervisor = subprocess.Popen(
            [sys.executable, "-P", "-m", "rolemesh.local.supervisor.main", folder.path, *map(str, inherited)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=inherited,
            start_new_session=True,
        )
        threading.Thread(target=supervisor.wait, name="rolemesh-reaper", daemon=True).start()
        return _dial(address)
