"""What the archive holds for one run, and what a client may ask to be done with it."""

from typing import Literal

from rolemesh_broker.store.archive import shelf
from rolemesh_protocol.errors import InvalidInput
from rolemesh_protocol.messages.export import Export
from rolemesh_protocol.messages.result import Id, Message

ARCHIVE = "archive"
"""The field of an archived run's hash that holds its copy's address."""


class Copy(Export):
    budget: dict[str, str]
    """What has been spent, for a run that is resumed."""


class Chore(Message):
    request_id: Id = ""
    action: Literal["delete", "redact", "restore"]
    run_id: Id
    fields: tuple[str, ...] = ()


def fetch(address: str) -> tuple[Copy, int]:
    """With its size in bytes."""
    data = shelf.read(address)
    try:
        return Copy.decode(data), len(data)
    except InvalidInput as error:
        raise shelf.ArchiveError(f"the archived copy {address} cannot be used: {error}") from None
