"""Take an action that may repeat writes, with a yes that covers only the writes that a person was shown."""

from collections.abc import Awaitable, Callable
from typing import Protocol, TypeVar

from rolemesh.client.reruns.writes import WouldRepeatWrites

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Action(Protocol[T_co]):
    """A fork, resume, redrive or approval, with its other arguments bound."""

    def __call__(self, *, repeat_writes: bool) -> Awaitable[T_co]: ...


async def with_confirmation(action: Action[T], agreed: Callable[[list[str]], bool]) -> T:
    """Raises WouldRepeatWrites unless `agreed` holds for the writes that the action would repeat now.

    The run may have changed while the person read the list, so the list is worked out again.
    """
    try:
        return await action(repeat_writes=False)
    except WouldRepeatWrites as repeat:
        if not agreed(repeat.writes):
            raise
    return await action(repeat_writes=True)
