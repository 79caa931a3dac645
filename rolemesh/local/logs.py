"""The processes' log files: NAME.log for stderr and NAME.out for stdout.

Processes append straight to their files, so logging costs the supervisor nothing and never waits for it.
The price is that rotation must copy a file to FILE.1 and then empty it, and loses a line that is written
in the instant between the two.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rolemesh.local.lock import try_lock

ROTATE_BYTES = 8 << 20
_LONGEST_LINE = 1 << 20
_LAST_WORDS = 20_000  # characters


class LogLine(NamedTuple):
    process: str
    text: str


def open_log(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)


def write_log(text: str) -> None:
    """Add a line to this process's own log, if the disk has room."""
    with suppress(OSError):
        os.write(2, os.fsencode(f"{text}\n"))


def rotate_logs(folder: Path) -> None:
    with suppress(OSError):  # a full disk is for the store to report
        for path in _live_files(folder):
            if path.stat().st_size > ROTATE_BYTES:
                _rotate(path)


def _rotate(path: Path) -> None:
    draft = path.with_name("rotating")
    with path.open("r+b", buffering=0) as live:
        if not try_lock(live.fileno()):
            return
        draft.touch(0o600)
        with draft.open("wb") as older:
            for _ in range(3):  # each round has less to catch up with
                older.write(live.read(path.stat().st_size - live.tell()))
            last = live.read(1 << 16)
            live.truncate(0)
            older.write(last)
        draft.replace(_older(path))


def _live_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if path.suffix in (".log", ".out"))


def _older(path: Path) -> Path:
    return path.with_name(f"{path.name}.1")


class LogReader:
    """Reads what is added to one log from now on. One that falls two rotations behind misses lines."""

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
        """The new whole lines."""
        *lines, self._unfinished = (self._unfinished + self._new_bytes()).split(b"\n")
        if len(self._unfinished) > _LONGEST_LINE:
            lines.append(self._unfinished)
            self._unfinished = b""
        return [line.decode(errors="replace") for line in lines]

    def last_words(self) -> str:
        """The last unread stretch of plain text, as opposed to JSON events: why a process exited."""
        lines = [*self.read(), self._unfinished.decode(errors="replace")]
        words: list[str] = []
        for line in reversed(lines):
            if line.startswith('{"') and line.endswith("}"):
                if words:
                    break
            elif words or line.strip():
                words.append(line)
        return "\n".join(reversed(words)).strip()[-_LAST_WORDS:]

    def _new_bytes(self) -> bytes:
        data = b""
        with suppress(FileNotFoundError), self._path.open("rb") as live:
            if not try_lock(live.fileno(), shared=True):
                return data
            if (rotation := self._last_rotation()) != self._rotation and rotation is not None:
                data = _older(self._path).read_bytes()[self._offset :]
                self._rotation, self._offset = rotation, 0
            live.seek(min(self._offset, os.fstat(live.fileno()).st_size))
            data += live.read()
            self._offset = live.tell()
        return data

    def _last_rotation(self) -> tuple[int, int] | None:
        try:
            older = _older(self._path).stat()
        except FileNotFoundError:
            return None
        return older.st_ino, older.st_mtime_ns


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
