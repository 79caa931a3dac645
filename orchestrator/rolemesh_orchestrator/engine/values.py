"""This module holds a run's inputs and outputs. Each distinct value is stored once, under its digest."""

from collections.abc import Iterable
from typing import Any

from rolemesh_protocol import jsonvalue
from rolemesh_protocol.bounds import MAX_RUN_BYTES, MIB
from rolemesh_protocol.errors import TooLarge


class Values:
    """The values of one run, by digest. It keeps track of those that have yet to be stored."""

    def __init__(self, stored: dict[str, bytes]) -> None:
        self.encoded = stored
        self.size = sum(map(len, stored.values()))
        self.unsaved: list[str] = []
        self.written = 0
        """Bytes added, or copied for child runs, since the leader last reset this count."""
        self._decoded: dict[str, Any] = {}
        self._digests: dict[int, str] = {}
        """The digests of the decoded values, by `id`. This saves encoding an output that is passed on whole."""

    def put(self, value: Any) -> str:
        """Add a value, and return its digest. Raises TooLarge if the value or the whole run is past its bound."""
        if known := self._digests.get(id(value)):
            return known
        data = jsonvalue.encode_payload(value)
        digest = jsonvalue.digest(data)
        if digest not in self.encoded and self.size + len(data) > MAX_RUN_BYTES:
            raise TooLarge(
                f"the run's inputs and outputs have passed {MAX_RUN_BYTES // MIB} MiB in all. "
                "Split the work over several runs, or pass addresses instead of contents"
            )
        return self._add(digest, data)

    def put_record(self, data: bytes) -> str:
        """Add one of the engine's own records. No bound applies, because recording a failure must not fail."""
        return self._add(jsonvalue.digest(data), data)

    def _add(self, digest: str, data: bytes) -> str:
        if digest not in self.encoded:
            self.encoded[digest] = data
            self.size += len(data)
            self.written += len(data)
            self.unsaved.append(digest)
        return digest

    def copy(self, digests: Iterable[str | None]) -> dict[str, bytes]:
        """The encoded values that a child run starts with."""
        copied = {digest: self.encoded[digest] for digest in digests if digest}
        self.written += sum(map(len, copied.values()))
        return copied

    def get(self, digest: str | None) -> Any:
        """The value, which is shared and must not be changed. No digest stands for null."""
        if digest is None:
            return None
        if digest not in self._decoded:
            self._decoded[digest] = value = jsonvalue.loads(self.encoded[digest])
            self._digests[id(value)] = digest
        return self._decoded[digest]
