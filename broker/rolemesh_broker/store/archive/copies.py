"""What the archive holds for one run, and what a client may ask to be done with it."""

from typing import Literal

from rolemesh_broker.store.archive import files as shelf
from rolemesh_protocol.errors import InvalidInput
from rolemesh_protocol.messages.result import Id, Message
from rolemesh_protocol.runs.export import Export

ARCHIVE = "archive"
"""The field of an archived run's hash that holds its copy's address."""


class RunCopy(Export):
    budget: dict[str, str]
    """What has been spent, for a run that is resumed."""


class AdminRequest(Message):
    request_id: Id = ""
    action: Literal["delete", "redact", "restore"]
    run_id: Id
    fields: tuple[str, ...] = ()


def read_copy(address: str) -> tuple[RunCopy, int]:
    """With its size in bytes."""
    data = shelf.read(address)
    try:
        return RunCopy.decode(data), len(data)
    except InvalidInput as error:
        raise shelf.ArchiveError(f"the archived copy {address} cannot be used: {error}") from None
