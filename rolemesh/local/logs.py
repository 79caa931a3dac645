"""Opens, rotates and follows the processes' log files: NAME.log for stderr and NAME.out for stdout.

Processes append straight to their files, so logging costs the supervisor nothing and never waits for it.
As a result, rotation must copy a file to FILE.1 and then empty it. A line written between those two steps is lost.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rolemesh.local.lock import try_lock

ROTATE_BYTES = 8 << 20
_MAX_LINE_BYTES = 1 << 20
_MAX_EXIT_MESSAGE_CHARS = 20_000


class LogLine(NamedTuple):
    """One line of a log, with the name of the process that wrote it."""

    process: str
    text: str


def write_log(text: str) -> None:
    """Add a line to this process's own log, if the disk has room."""
    with suppress(OSError):
        os.write(2, os.fsencode(f"{text}\n"))


def rotate_logs(folder: Path, max_bytes: int = ROTATE_BYTES) -> None:
    with suppress(OSError):  # The store reports a full disk.
        for path in _live_files(folder):
            if path.stat().st_size > max_bytes:
                _rotate(path)


def _rotate(path: Path) -> None:
    unfinished_copy = path.with_name("rotating")
    with path.open("r+b", buffering=0) as live:
        if not try_lock(live):
            return
        unfinished_copy.touch(0o600)
        with unfinished_copy.open("wb") as older:
            for _ in range(3):  # Each round copies the few lines that were written during the last one.
                older.write(live.read(path.stat().st_size - live.tell()))
            last = live.read(1 << 16)
            live.truncate(0)
            older.write(last)
        unfinished_copy.replace(_older(path))


def _live_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if path.suffix in (".log", ".out"))


def _older(path: Path) -> Path:
    return path.with_name(f"{path.name}.1")


class LogReader:
    """Reads what is added to one log from now on. A reader that falls two rotations behind misses lines."""

    def __init__(self, path: Path, *, from_start: bool = False) -> None:
        self._path = path
        self._offset = 0
        self._rotation: tuple[int, int] | None = None
        self._unfinished = b""
        if not from_start:
            with suppress(FileNotFoundError):
                self._rotation = self._last_rotation()
                self._offset = path.stat().st_size

    def read(self) -> list[str]:
        """Return the whole lines that were added since the last call."""
        *lines, self._unfinished = (self._unfinished + self._new_bytes()).split(b"\n")
        if len(self._unfinished) > _MAX_LINE_BYTES:
            lines.append(self._unfinished)
            self._unfinished = b""
        return [line.decode(errors="replace") for line in lines]

    def exit_message(self) -> str:
        """Return the last unread block of lines that are not JSON events. It usually says why the process exited."""
        lines = [*self.read(), self._unfinished.decode(errors="replace")]
        message: list[str] = []
        for line in reversed(lines):
            if line.startswith('{"') and line.endswith("}"):
                if message:
                    break
            elif message or line.strip():
                message.append(line)
        return "\n".join(reversed(message)).strip()[-_MAX_EXIT_MESSAGE_CHARS:]

    def _new_bytes(self) -> bytes:
        data = b""
        with suppress(FileNotFoundError), self._path.open("rb") as live:
            if not try_lock(live, shared=True):
                return data
            if (rotation := self._last_rotation()) != self._rotation and rotation is not None:
                data = _older(self._path).read_bytes()[self._offset :]
                self._rotation = rotation
                self._offset = 0
            live.seek(min(self._offset, os.fstat(live.fileno()).st_size))
            data += live.read()
            self._offset = live.tell()
        return data

    def _last_rotation(self) -> tuple[int, int] | None:
        """Identify the current FILE.1, so that a new rotation can be noticed."""
        with suppress(FileNotFoundError):
            older = _older(self._path).stat()
            return older.st_ino, older.st_mtime_ns
        return None


class LogFollower:
    """Reads what is added to any log in a folder from now on."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._readers = {path: LogReader(path) for path in _live_files(folder)}

    def read(self) -> list[LogLine]:
        for path in _live_files(self._folder):
            if path not in self._readers:
                self._readers[path] = LogReader(path, from_start=True)
        return [LogLine(path.stem, text) for path, reader in self._readers.items() for text in reader.read()]
