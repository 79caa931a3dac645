"""This module captures what Valkey prints. It uses a pipe, because a full disk would keep the text out of a file."""

import os
import threading
from contextlib import suppress
from pathlib import Path

from rolemesh.local.folder import open_private

_KEPT_BYTES = 1 << 16
_END_SECONDS = 1


class OutputCapture:
    """Keeps the latest output written to `pipe`, and logs it if the disk has room. The caller closes `pipe`."""

    def __init__(self, log: Path) -> None:
        self._log = open_private(log)
        self._source, self.pipe = os.pipe()
        self._latest = b""
        self._copier = threading.Thread(target=self._copy, name="valkey-output", daemon=True)
        self._copier.start()

    @property
    def text(self) -> str:
        return self._latest.decode(errors="replace")

    def wait_for_end(self) -> None:
        self._copier.join(_END_SECONDS)

    def _copy(self) -> None:
        while data := os.read(self._source, _KEPT_BYTES):
            with suppress(OSError):
                self._log.write(data)
            self._latest = (self._latest + data)[-_KEPT_BYTES:]
        os.close(self._source)
        self._log.close()
