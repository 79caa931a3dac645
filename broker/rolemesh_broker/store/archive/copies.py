"""This module defines the archived copy of a run, and the admin requests that a client can make about a run."""

from typing import Literal

from rolemesh_broker.store.archive import files
from rolemesh_protocol.errors import InvalidInput
from rolemesh_protocol.messages.result import Id, Message
from rolemesh_protocol.runs.export import Export

ARCHIVE = "archive"
"""The field of an archived run's hash that holds its copy's address."""


class RunCopy(Export):
    """A RunCopy holds all that is needed to restore a submitted run and its children to Redis."""

    budget: dict[str, str]
    """What the run has spent. It counts against the budgets again if the run is resumed."""


class AdminRequest(Message):
    """An AdminRequest asks the leader to delete, redact or restore an ended run."""

    request_id: Id = ""
    action: Literal["delete", "redact", "restore"]
    run_id: Id
    fields: tuple[str, ...] = ()


def read_copy(address: str) -> tuple[RunCopy, int]:
    """Read a copy from the archive. Return it with its size in bytes."""
    data = files.read(address)
    try:
        return RunCopy.decode(data), len(data)
    except InvalidInput as error:
        raise files.ArchiveError(f"the archived copy {address} cannot be used: {error}") from None
