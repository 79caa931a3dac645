"""A cancellation must end a call to the store, even if a library has swallowed it."""

import asyncio
from contextlib import suppress

import pytest

from rolemesh_broker.store.connection import cancellable


@pytest.mark.parametrize("fails", [False, True])
def test_a_swallowed_cancellation_is_raised_whether_the_call_succeeds_or_fails(fails):
    async def call():
        with cancellable():
            asyncio.current_task().cancel()
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(0)
            if fails:
                raise ConnectionError

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(call())
