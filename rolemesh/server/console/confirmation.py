"""This module asks for confirmation before a form repeats writes.

The confirming form is the original form again, with a digest of the writes that the person was shown.
"""

from dataclasses import dataclass
from typing import TypeVar

from fastapi import Request

from rolemesh.client.reruns.confirmation import Action, with_confirmation
from rolemesh.client.reruns.writes import WouldRepeatWrites
from rolemesh_protocol import jsonvalue

T = TypeVar("T")

SHOWN = "shown"
"""The form field that holds the digests, separated by spaces."""


@dataclass
class Unconfirmed(Exception):
    """The person has not yet confirmed these writes."""

    writes: dict[str, list[str]]
    """The writes, under a description of the action that would repeat them."""
    done: str = ""
    """For a form that acts on a group, this says what it has already done."""

    @property
    def digests(self) -> str:
        return " ".join(_digest(what, writes) for what, writes in self.writes.items())


def _digest(what: str, writes: list[str]) -> str:
    return jsonvalue.fingerprint([what, writes])


async def confirmed(request: Request, what: str, action: Action[T]) -> T:
    """Run the action. Raise Unconfirmed if it would repeat writes that the form has not confirmed."""
    shown = str((await request.form()).get(SHOWN, "")).split()
    try:
        return await with_confirmation(action, lambda writes: _digest(what, writes) in shown)
    except WouldRepeatWrites as repeat:
        raise Unconfirmed({what: repeat.writes}) from None
