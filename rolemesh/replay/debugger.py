"""With `--debug`, a replay stops in pdb at the first line of the user's own code."""

import pdb
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

from rolemesh.replay.result import StopReplay


class Debugger:
    """Starts pdb once, at the first call of a function that is defined in the project's folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._pdb: pdb.Pdb | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        if self._pdb is None:
            sys.setprofile(self._break)
            threading.setprofile(self._break)
        try:
            yield
        finally:
            sys.setprofile(None)
            threading.setprofile(None)
        if self._pdb and self._pdb.quitting:
            raise StopReplay

    def _break(self, frame: FrameType, event: str, _argument: object) -> None:
        name = frame.f_code.co_filename
        own = name.startswith(f"{self._folder}/") and "site-packages" not in name
        if event == "call" and own and self._pdb is None:
            sys.setprofile(None)
            self._pdb = pdb.Pdb(nosigint=True)
            self._pdb.set_trace(frame)
