"""This module checks that the disk under the embedded store has free space."""

import errno
import tempfile
from pathlib import Path

from rolemesh_protocol.errors import Unavailable

MIN_FREE_BYTES = 256 << 10


class DiskFull(Unavailable):
    """The embedded store cannot write until someone frees space."""

    def __init__(self, folder: Path) -> None:
        disk = next(path for path in (folder, *folder.parents) if path.is_mount())
        super().__init__(
            f"The disk that holds {folder} is full (it is mounted at {disk}), so the embedded store takes no work. "
            "Free some space there. No accepted run is lost, and a running mesh then goes on by itself"
        )


def require_free_space(folder: Path, size: int = MIN_FREE_BYTES) -> None:
    """Raise DiskFull unless `size` bytes can be written. A real write also detects an exhausted quota."""
    try:
        with tempfile.TemporaryFile(dir=folder if folder.exists() else folder.parent) as probe:
            probe.write(bytes(size))
    except OSError as error:  # Any other error is reported when the store starts.
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise DiskFull(folder) from None
