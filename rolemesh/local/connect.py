"""This module connects a command to the supervisor of a .rolemesh folder, and starts one if there is none."""

import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack

from rolemesh.local.channel import SupervisorChannel
from rolemesh.local.folder import StackFolder, open_private
from rolemesh.local.lock import try_lock
from rolemesh_protocol.errors import Unavailable

_CONNECT_SECONDS = 30


def connect(folder: StackFolder) -> tuple[SupervisorChannel, bool]:
    """Return the channel, and whether the supervisor was already running. The caller must hold commands.lock."""
    deadline = time.monotonic() + _CONNECT_SECONDS
    with folder.socket_address() as address, open_private(folder.owner_lock) as owner_lock:
        while time.monotonic() < deadline:
            if try_lock(owner_lock):
                return _start_supervisor(folder, address, owner_lock.fileno()), False
            try:
                return _open_channel(address), True
            except (FileNotFoundError, ConnectionError):
                time.sleep(0.01)  # A supervisor is about to start, or the Valkey of a killed one is about to exit.
    raise Unavailable(
        f"A process holds {folder.owner_lock}, but no supervisor answers. "
        f"End the processes listed in {folder.record} and try again"
    )


def _open_channel(address: str) -> SupervisorChannel:
    with ExitStack() as undo:
        connection = undo.enter_context(socket.socket(socket.AF_UNIX))
        connection.setblocking(True)
        connection.connect(address)
        channel = SupervisorChannel(connection)
        undo.pop_all()
    return channel


def _start_supervisor(folder: StackFolder, address: str, owner_lock: int) -> SupervisorChannel:
    """Bind the socket here and pass it on, so that commands can connect while the supervisor is still starting."""
    folder.socket.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as listener, open_private(folder.logs / "supervisor.log") as log:
        listener.bind(address)
        listener.listen(socket.SOMAXCONN)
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
        return _open_channel(address)
