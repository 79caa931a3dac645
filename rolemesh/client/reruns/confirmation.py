"""This module runs an action that may repeat writes, once a person has confirmed exactly those writes."""

from collections.abc import Awaitable, Callable
from typing import Protocol, TypeVar

from rolemesh.client.reruns.writes import WouldRepeatWrites

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Action(Protocol[T_co]):
    """A fork, resume, redrive or approval, with all arguments but `repeat_writes` already bound."""

    def __call__(self, *, repeat_writes: bool) -> Awaitable[T_co]: ...


async def with_confirmation(action: Action[T], is_confirmed: Callable[[list[str]], bool]) -> T:
    """Run the action. Raise WouldRepeatWrites unless `is_confirmed` accepts the writes that it would repeat now.

    The run may have changed while the person read the list, so the list is computed again.
    """
    try:
        return await action(repeat_writes=False)
    except WouldRepeatWrites as repeat:
        if not is_confirmed(repeat.writes):
            raise
    return await action(repeat_writes=True)
