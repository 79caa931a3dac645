"""This module repairs Valkey's append-only file (AOF) after a power cut.

Valkey answers a command only after it has synced it. So an unfinished write at the end of the file was never
acknowledged, and it is safe to cut off. Damage anywhere else may affect acknowledged writes, so the user must decide.
"""

import mmap
import os
import re
import shlex
from pathlib import Path

from rolemesh_protocol.errors import Unavailable

_WORD_COUNT = re.compile(rb"\*([1-9]\d{0,9})\r\n")
_WORD_LENGTH = re.compile(rb"\$(\d{1,10})\r\n")
_PART_OF_HEADER = re.compile(rb"([*$]\d*\r?)?")
_COMMAND = re.compile(rb"\*[1-9]\d*\r\n\$\d+\r\n([A-Za-z]+)\r\n")


def ends_cleanly(folder: Path) -> bool:
    """Whether the file ends as a command does. With no checksum, Valkey could read zeros there as part of a value."""
    if (path := _newest_file(folder)) is None:
        return True
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 2))
        return file.read() in (b"", b"\r\n")


def cut_unfinished_write(folder: Path) -> int:
    """Cut an unfinished write from the end, and return its size. Other damage raises Unavailable, and is left alone."""
    path = _newest_file(folder)
    if path is None or not (size := path.stat().st_size):
        return 0
    with path.open("r+b") as file:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            committed, readable = _scan(data)
            unfinished = _is_unfinished_write(data, readable)
        if not unfinished:
            raise Unavailable(
                f"The embedded store's file {path} is damaged at byte {readable:,} of {size:,}. "
                f"{recovery_advice(folder)}. "
                "To keep only what was stored before the damage, copy that folder and then run: "
                f"truncate -s {committed} {shlex.quote(str(path))}\n"
                "That loses the later runs, and steps that had ended after that point run again"
            )
        file.truncate(committed)
        os.fsync(file.fileno())
    return size - committed


def recovery_advice(folder: Path) -> str:
    return f"Restore {folder} from a backup, or move it away to start with an empty store"


def _newest_file(folder: Path) -> Path | None:
    """The file that Valkey appends to, which is the last incremental file in its manifest."""
    manifest = folder / "appendonlydir" / "appendonly.aof.manifest"
    listed = manifest.read_text(errors="replace") if manifest.exists() else ""
    names = re.findall(r"^file ([\w.]+) seq \d+ type i\b", listed, re.MULTILINE)
    return manifest.with_name(names[-1]) if names and manifest.with_name(names[-1]).exists() else None


def _scan(data: mmap.mmap) -> tuple[int, int]:
    """Return the offsets at which the last whole transaction and the last whole command end."""
    committed = position = 0
    in_transaction = False
    while command := _COMMAND.match(data, position):
        end, whole = _read_command(data, position)
        if not whole:
            break
        position = end
        if (name := command[1].upper()) in (b"MULTI", b"EXEC"):
            in_transaction = name == b"MULTI"
        if not in_transaction:
            committed = position
    return committed, position


def _is_unfinished_write(data: mmap.mmap, start: int) -> bool:
    """Whether the command at `start` is the last one, and is valid up to the first zero byte or the end of the file."""
    zeros = data.find(b"\0", start)
    written = len(data) if zeros < 0 else zeros
    reached, _ = _read_command(data, start)
    cut_short = reached > written or _PART_OF_HEADER.fullmatch(data, reached, written)
    return bool(cut_short) and not _COMMAND.search(data, start + 1)


def _read_command(data: mmap.mmap, start: int) -> tuple[int, bool]:
    """Return the offset that the command's length headers lead to, and whether the command is whole."""
    if not (count := _WORD_COUNT.match(data, start)):
        return start, False
    position = count.end()
    for _ in range(int(count[1])):
        if not (length := _WORD_LENGTH.match(data, position)):
            return position, False
        position = length.end() + int(length[1]) + 2
        if data[position - 2 : position] != b"\r\n":
            return position, False
    return position, True
