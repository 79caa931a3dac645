"""This module reads Redis keys of any size in small steps, so that Redis keeps serving other runs."""

from collections.abc import Iterator, Sequence
from typing import Any

from rolemesh_broker.store.connection import Connection
from rolemesh_broker.store.runs import as_hash

_KEYS_PER_CALL = 500


class ReadLimitExceeded(Exception):
    """A BoundedReader has read more bytes than its limit allows."""


class BoundedReader:
    """A BoundedReader counts the bytes that it reads, and raises ReadLimitExceeded once they exceed `limit`."""

    def __init__(self, connection: Connection, limit: float) -> None:
        self.keys = connection.keys
        self._connection = connection
        self._limit = limit
        self.size = 0

    def count(self, size: int) -> None:
        self.size += size
        if self.size > self._limit:
            raise ReadLimitExceeded

    def read(self, *command: Any) -> Any:
        """Send one command. Its reply must be small, because it is read in one step."""
        (answer,) = self._connection.read(command)
        self.count(len(repr(answer)))
        return answer

    def contents(self, keys: Sequence[str]) -> Iterator[list[bytes]]:
        """Yield the contents of each hash, set or list. A field or member may appear twice."""
        done = 0
        cursor = b"0"
        content: list[bytes] = []
        while done < len(keys):
            wanted = keys[done : done + _KEYS_PER_CALL]
            cursor, size, *parts = self._connection.call("archive/read_keys", cursor, *wanted)
            self.count(size)
            for number, part in enumerate(parts, 1):
                content += part
                if number < len(parts) or cursor == b"0":
                    yield content
                    done += 1
                    content = []

    def hashes(self, keys: Sequence[str]) -> Iterator[dict[bytes, bytes]]:
        return map(as_hash, self.contents(keys))

    def members(self, key: str) -> list[str]:
        return self.sets([key])[0]

    def sets(self, keys: Sequence[str]) -> list[list[str]]:
        return [sorted({member.decode() for member in members}) for members in self.contents(keys)]

    def matching(self, pattern: str) -> set[str]:
        """Return the keys that match. This scans all of Redis, so each step counts as an extra kilobyte."""
        cursor = None
        found: set[str] = set()
        while cursor != 0:
            cursor, page = self.read("SCAN", cursor or 0, "MATCH", pattern, "COUNT", 1000)
            self.count(1024)
            found.update(key.decode() for key in page)
        return found
