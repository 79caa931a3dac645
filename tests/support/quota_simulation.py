"""This module runs minutes of model calls in a second, through the real scripts in a real store.

Only the clock is replaced. One queue of waiting calls stands for the workers, and asks the store as Admission does.
"""

import asyncio
import heapq
import random
import uuid
from collections import deque
from dataclasses import dataclass
from itertools import count

import redis

from rolemesh_agents.models.chat import ProviderError, Reply
from rolemesh_agents.models.quota import ProviderQuota
from rolemesh_broker.store.connection import script_source
from rolemesh_broker.store.keys import Keys
from rolemesh_broker.store.worker.attempts import RedisAttemptStore
from rolemesh_protocol.dispatch.tickets import LimitNeed
from rolemesh_protocol.mesh.model import Model
from rolemesh_protocol.messages.envelope import Envelope
from rolemesh_protocol.messages.result import Usage
from rolemesh_protocol.runs.calls import Receipt, Reservation
from tests.support.provider import Request

EPOCH = 1_800_000_000
_LONGEST_SLEEP = 1
_OVERESTIMATE = 1.2


@dataclass(frozen=True)
class Call:
    """A call's average size and duration. Output and duration vary by up to half."""

    input: int = 400
    output: int = 200
    max_output: int = 1000
    seconds: float = 2


class _Connection:
    """This connection runs each script at the simulation's time."""

    def __init__(self, url, clock):
        self.keys = Keys(uuid.uuid4().hex)
        self.redis = redis.Redis.from_url(url)
        self._clock = clock
        self._scripts = {}

    async def call(self, script, *args):
        if script not in self._scripts:
            source = script_source(script, self.keys).replace("redis.call('TIME')", "{KEYS[1], KEYS[2]}")
            self._scripts[script] = self.redis.register_script(source)
        seconds, fraction = divmod(self._clock(), 1)
        return self._scripts[script](keys=(EPOCH + int(seconds), int(fraction * 10**6)), args=args)


class Simulation:
    """A simulation sends calls to a provider's quota. At most `slots` wait or run at once."""

    def __init__(self, url, quota_class, counter, *, counting, limit=None, slots=128, seed=1, **options):
        self.now = 0
        self.quota = quota_class(counter, clock=lambda: self.now, **options)
        self.sent = []
        """Each request that reached the provider."""
        self.connection = _Connection(url, lambda: self.now)
        self.connection.redis.sadd(self.connection.keys.leases + "worker", "offer")
        task = Envelope.model_construct(msg_id="offer", run_id="run", task_id="task", receiver="role")
        self.store = RedisAttemptStore(self.connection, "worker", task)
        self.model = ProviderQuota("chat", Model(model="chat", token_counting=counting))
        self.key = ""
        """The limit's key for the calls that are admitted from now on."""
        self._limit = limit
        self._free_slots = slots
        self._waiting = deque()
        self._events = []
        self._order = count()
        self._next_poll = None
        self._random = random.Random(seed)

    def submit(self, call, times):
        self._waiting.extend((str(next(self._order)), call) for _ in range(times))

    def take_each_second(self, seconds, **amounts):
        """Let another program use the same quota."""

        async def take():
            self.quota.take(self.now, **amounts)

        for second in range(seconds):
            self._after(second, take)

    def run(self, seconds):
        asyncio.run(self._run(self.now + seconds))

    def refused(self, since=0):
        return sum(request.status == 429 for request in self.sent if request.time >= since)

    def fullest_minute(self, measure):
        """Return the most that the provider has counted in any 60 seconds."""
        charges = [(at, amount) for at, counted, amount in self.quota.charges if counted == measure]
        return max(sum(amount for at, amount in charges if end - 60 < at <= end) for end, _ in charges)

    def kill_calls_in_flight(self):
        """No call that runs now will answer. The store settles them as it does for a dead worker."""
        self._events.clear()
        for name in self.connection.redis.hkeys(self.connection.keys.calls + "offer"):
            owner = ("worker", "offer", "task", "run")
            asyncio.run(self.connection.call("worker/write_journal", *owner, name, '{"forfeit": true}', 0, 0))
            self._free_slots += 1

    async def _run(self, end):
        await self._admit()
        while self._events and self._events[0][0] < end:
            self.now, _, action = heapq.heappop(self._events)
            await action()
        self.now = end

    def _after(self, seconds, action):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action))

    async def _poll(self):
        if self.now == self._next_poll:
            await self._admit()

    async def _admit(self):
        while self._waiting and self._free_slots:
            name, call = self._waiting[0]
            most = Usage(input_tokens=round(call.input * _OVERESTIMATE), output_tokens=call.max_output)
            needs = [(LimitNeed("limit", self.key, tokens=most.tokens), self._limit)] if self._limit else []
            if refusal := await self.store.reserve(Reservation(name, needs, 0, "chat", most, quota=self.model.use)):
                wait = max(0.002, min(refusal.seconds, _LONGEST_SLEEP))
                self._next_poll = self.now + wait
                self._after(wait, self._poll)
                return
            self._waiting.popleft()
            self._free_slots -= 1
            self._after(self._random.uniform(0.01, 0.2), lambda name=name, call=call: self._arrive(name, call))

    async def _arrive(self, name, call):
        request = Request("", {}, b"    " * call.input, {"max_tokens": call.max_output}, self.now)
        self.sent.append(request)
        refusal = self.quota.admit(request)
        request.status = refusal.status if refusal else 200
        size = self._random.uniform(0.5, 1.5)

        async def answer():
            request.usage = call.input, min(call.max_output, round(call.output * size))
            usage = Usage(input_tokens=request.usage[0], output_tokens=request.usage[1])
            reply = Reply(headers=self.quota.headers(request), cached_tokens=getattr(self.quota, "cached_tokens", 0))
            await self._settle(Receipt(name, usage, quota=self.model.report(reply)))

        async def refuse():
            await self.store.hold_back("chat", float(refusal.headers["Retry-After"]))
            error = ProviderError("rate_limited", "Slow down.", headers=self.quota.headers(request))
            self._waiting.appendleft((name, call))
            await self._settle(Receipt(name, quota=self.model.report(error)))

        self._after(0.02 if refusal else call.seconds * size, refuse if refusal else answer)

    async def _settle(self, receipt):
        await self.store.write([], receipt)
        self._free_slots += 1
        await self._admit()
