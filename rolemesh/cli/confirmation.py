"""This module asks for confirmation before a command repeats writes."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from rolemesh.cli.output import print_note
from rolemesh_protocol.errors import Conflict

if TYPE_CHECKING:
    from rolemesh.client.reruns.confirmation import Action

T = TypeVar("T")

Yes = Annotated[bool, typer.Option("--yes", help="Repeat writes without asking.")]


async def confirmed(what: str, action: Action[T], *, yes: bool) -> T:
    """Run the action. If it would repeat writes, list them, and then ask on a terminal or else require `--yes`."""
    from rolemesh.client.reruns.confirmation import with_confirmation
    from rolemesh.client.reruns.writes import WouldRepeatWrites

    shown: list[str] = []

    while True:
        try:
            return await with_confirmation(action, lambda writes: writes == shown)
        except WouldRepeatWrites as repeat:
            shown[:] = repeat.writes
        if not (yes or sys.stdin.isatty()):
            raise Conflict(f"{what} may repeat these writes: {'; '.join(shown)}. Give --yes to go ahead")
        print_note("\n  ".join([f"note: {what} may repeat these writes:", *shown]))
        if yes:
            return await action(repeat_writes=True)
        typer.confirm("Go ahead?", abort=True, err=True)
