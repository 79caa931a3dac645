"""This module defines where a process serves its metrics and probes. Importing it does not load the server."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ListenAddress:
    """A ListenAddress is the host and port of a MonitoringServer."""

    host: str
    port: int
    """Port 0 selects any free port."""
    file: Path | None = None
    """The server writes its process id and URL to this file, so that `rolemesh up` can find it."""
