"""The API and console of `up`: on loopback, with a token that stays in the .rolemesh folder."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rolemesh.local.folder import StackFolder
from rolemesh.server.listener import listen, url_of
from rolemesh.server.tokens import Tokens

_HOST = "127.0.0.1"


def _folder(mesh_file: Path) -> StackFolder:
    return StackFolder(mesh_file.parent.resolve() / ".rolemesh")


def _tokens(folder: StackFolder) -> Tokens:
    file = folder.path / "api-token"
    with os.fdopen(os.open(file, os.O_RDWR | os.O_CREAT, 0o600), "r+") as kept:
        if not (token := kept.read().strip()):
            kept.write(token := secrets.token_hex(24))
    return Tokens.from_environment(otherwise=token)


def local_console_link(mesh_file: Path) -> str | None:
    """None unless `up` is running here."""
    folder = _folder(mesh_file)
    with suppress(OSError, ValueError):
        pid, url = (folder.addresses / "console").read_text().split()
        os.kill(int(pid), 0)
        return _tokens(folder).link(url)
    return None


class LocalConsole:
    """Takes its port at once, so that a mistake shows before anything has started."""

    def __init__(self, mesh_file: Path, port: int | None) -> None:
        Tokens.from_environment(otherwise=secrets.token_hex())
        self._folder, self._listener = _folder(mesh_file), listen(_HOST, port)

    @contextmanager
    def serving(self, mesh: str, redis_url: str) -> Iterator[str]:
        """Gives a link that signs in."""
        from rolemesh.server.main import ApiServer

        tokens, url = _tokens(self._folder), url_of(_HOST, self._listener.getsockname()[1])
        self._folder.addresses.mkdir(exist_ok=True)
        (self._folder.addresses / "console").write_text(f"{os.getpid()} {url}\n")
        with ApiServer(mesh, redis_url, tokens).in_thread(self._listener):
            yield tokens.link(url)
