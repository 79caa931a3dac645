"""Ask before a form repeats writes. The confirming form is the same form again, with a digest of what was shown."""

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
    """The person has yet to say yes to these writes."""

    writes: dict[str, list[str]]
    """By the action that would repeat them, in words."""
    done: str = ""
    """What the form has done already, if it is for a group."""

    @property
    def digests(self) -> str:
        return " ".join(_digest(what, writes) for what, writes in self.writes.items())


def _digest(what: str, writes: list[str]) -> str:
    return jsonvalue.fingerprint([what, writes])


async def confirmed(request: Request, what: str, action: Action[T]) -> T:
    """Take the action, unless it would repeat other writes than the form has confirmed. Then raises Unconfirmed."""
    shown = str((await request.form()).get(SHOWN, "")).split()
    try:
        return await with_confirmation(action, lambda writes: _digest(what, writes) in shown)
    except WouldRepeatWrites as repeat:
        raise Unconfirmed({what: repeat.writes}) from None
