"""Where a process serves its metrics and probes. Apart from the server, which a process without a port never loads."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ListenAddress:
    host: str
    port: int
    """Any free one, if 0."""
    file: Path | None = None
    """Gets the process's id and URL, which is how `rolemesh up` finds it."""
