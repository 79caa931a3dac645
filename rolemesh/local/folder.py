"""The .rolemesh folder beside mesh.yaml.

owner.lock     Held by the supervisor and inherited by Valkey, because two servers on one folder lose data.
commands.lock  Shared by the commands. The supervisor takes it in order to stop, so newcomers wait.
socket         Where commands tell the supervisor what they need.
stack.json     The store's URL, which is kept between stacks, and the pid of each process.
api-token      The token of the API and console that `up` serves.
store/         Valkey's data.
logs/          Each process's output.
addresses/     Where each process that `up` started serves its metrics, and where its console is.
"""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

_LONGEST_ADDRESS = 100  # bytes; macOS allows 103 and Linux 107


@dataclass(frozen=True)
class StackRecord:
    url: str | None = None
    pids: dict[str, int] = field(default_factory=dict)


class StackFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.store = path / "store"
        self.logs = path / "logs"
        self.addresses = path / "addresses"
        self.socket = path / "socket"
        self._record = path / "stack.json"

    def prepare(self) -> None:
        self.path.mkdir(mode=0o700, exist_ok=True)
        self.path.chmod(0o700)
        self.logs.mkdir(mode=0o700, exist_ok=True)
        if not (ignore := self.path / ".gitignore").exists():
            ignore.write_text("*\n")

    def open_owner_lock(self) -> int:
        return os.open(self.path / "owner.lock", os.O_RDWR | os.O_CREAT, 0o600)

    def open_commands_lock(self) -> int:
        return os.open(self.path / "commands.lock", os.O_RDWR | os.O_CREAT, 0o600)

    @contextmanager
    def address(self) -> Iterator[str]:
        """A name for the socket that is short enough to bind or connect to."""
        if len(os.fsencode(self.socket)) <= _LONGEST_ADDRESS:
            yield str(self.socket)
            return
        with tempfile.TemporaryDirectory(prefix="rolemesh-", dir="/tmp") as near:  # TMPDIR may be long too
            link = Path(near, "link")
            link.symlink_to(self.path)
            yield str(link / self.socket.name)

    def read_record(self) -> StackRecord:
        try:
            return StackRecord(**json.loads(self._record.read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            return StackRecord()

    def write_record(self, record: StackRecord) -> None:
        draft = self._record.with_suffix(".draft")
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
            json.dump(asdict(record), file, indent=2)
        draft.replace(self._record)
