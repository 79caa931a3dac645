"""Calls that wait for a limit ask the store one by one, and several at once when the limit has room."""

import asyncio
import gc
from types import SimpleNamespace

from rolemesh_agents.calls.admission import Admission, LimitQueues
from rolemesh_agents.calls.tracker import CallTracker, enclosing_calls
from rolemesh_protocol.mesh.model import Role
from rolemesh_protocol.runs.calls import Refusal, Reservation


class Store:
    """This store grants as many calls as it has `room` for, in the order in which they ask."""

    def __init__(self):
        self.room = self.asking = self.most_asking = 0
        self.granted = []

    async def reserve(self, reservation):
        refusal = Refusal("quota", 0.01) if len(self.granted) == self.room else None
        if not refusal:
            self.granted.append(int(reservation.id))
        self.asking += 1
        self.most_asking = max(self.most_asking, self.asking)
        await asyncio.sleep(0.002)
        self.asking -= 1
        return refusal


async def sleep(seconds, woken):
    timer = asyncio.get_running_loop().call_later(seconds, woken.set)
    await woken.wait()
    timer.cancel()
    woken.clear()


def test_a_queue_empties_in_order_and_many_calls_at_a_time():
    store, queues = Store(), LimitQueues(Role(handler="a:b"), {})
    tracker = SimpleNamespace(measurements=[], stopping=False, sleep=sleep)

    async def settle(room):
        store.room = room
        while len(store.granted) < room or store.asking > 1:  # noqa: ASYNC110 - the test only watches
            await asyncio.sleep(0.005)
        await asyncio.sleep(0.05)
        most, store.most_asking = store.most_asking, 0
        return most

    async def run():
        async with asyncio.TaskGroup() as calls:
            for number in range(200):
                admission = Admission(queues, SimpleNamespace(timeout=None), store, None, tracker)
                calls.create_task(admission.admit(Reservation(str(number), [], number)))
            await asyncio.sleep(0.01)
            await settle(0)
            return [await settle(room) for room in (0, 100, 100, 200)]

    full, opened, full_again, _ = asyncio.run(run())
    assert (full, full_again) == (1, 1)
    assert opened > 10
    assert store.granted == list(range(200))


def test_collecting_an_abandoned_call_leaves_another_calls_context_alone():
    def tracker():
        return CallTracker(SimpleNamespace(timeout=None), None, 0)

    async def collect():
        gc.collect()
        return len(enclosing_calls())

    async def run():
        abandoned = asyncio.create_task(tracker().run(asyncio.Event().wait))
        await asyncio.sleep(0.01)
        del abandoned
        return await tracker().run(collect)

    assert asyncio.run(run()) == 1
