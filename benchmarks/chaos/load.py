"""Plays the users, who submit, signal, follow, answer, resume and cancel runs. Faults hit all of those calls."""

import asyncio
import random
from contextlib import suppress
from functools import partial

from benchmarks.chaos.outside_log import Acknowledged, Raised, Repeat, Streamed, Surprise, Write, name_in
from benchmarks.chaos.workload import ANSWER, plan_runs
from rolemesh import AsyncClient, Conflict, NotFound, Unavailable

USERS = 400
"""At most this many runs are unfinished, so the submissions, and the faults with them, keep pace with the mesh."""


class Load:
    """A Load runs its users on an event loop. Another thread may read its counts, and set `allowed` and `stopping`."""

    def __init__(self, cluster, log, seed, runs):
        self._cluster = cluster
        self._log = log
        self._seed = seed
        self._runs = runs
        self._jobs = {}
        """The plan of each run that has a user now."""
        self._repeating = False
        self.stopping = False
        self.allowed = 0
        """How many runs may have been submitted by now."""
        self.begun = 0
        self.ended = 0
        self.unplanned = 0
        """How many runs have ended in another status than was planned."""

    def repeat(self):
        """Have every user start again, as a client does after the store has lost writes."""
        self._repeating = True

    def is_done(self):
        return not self._repeating and self.ended == min(self.allowed, self._runs)

    async def run(self):
        async with AsyncClient(self._cluster.mesh.name, self._cluster.store.url) as self._client:
            while not self.stopping:
                self.begun = self.ended = 0
                self._repeating = False
                async with asyncio.TaskGroup() as self._group:
                    self._tasks = set()
                    self._spawn(self._admit_users())
                    self._spawn(self._watch_approvals())
                    await _until(lambda: self.stopping or self._repeating)
                    for task in self._tasks:
                        task.cancel()

    def _spawn(self, coroutine):
        task = self._group.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _admit_users(self):
        for name, job in plan_runs(self._seed, 0, self._runs):
            await _until(lambda: self.begun < min(self.allowed, self.ended + USERS))
            self.begun += 1
            submitted = asyncio.Event()
            self._spawn(self._use(name, job, submitted))
            if job.thread:  # The runs of a thread must be submitted in order.
                await submitted.wait()

    async def _use(self, name, job, submitted):
        self._jobs[name] = job
        try:
            if job.cap_usd:
                await _answered(self._client.set_tenant, job.tenant, usd_per_month=job.cap_usd)
            options = {"id": name, "tenant": job.tenant, "thread": job.thread, "start_at": job.start_at}
            run = await _answered(self._client.submit, job.workflow, job.input, **options)
            self._log.add(name, Acknowledged(run.id))
            submitted.set()
            info = await self._see_to_the_end(name, job, run)
            if info.status != job.status:
                self._log.add(name, Surprise(f"its user's wait ended with the status {info.status}"))
                self.unplanned += 1
        except Exception as error:  # noqa: BLE001 - the checker reports it, and the trial goes on
            self._log.add(name, Surprise(f"its user met {error!r}"))
            self.unplanned += 1
        submitted.set()
        del self._jobs[name]
        self.ended += 1

    async def _see_to_the_end(self, name, job, run):
        if job.signals:
            await asyncio.sleep(random.uniform(0, 1))  # Some signals come before their waits, and some after.
            for value in sorted(job.signals * 2):
                await _answered(run.signal, "callback", value, idempotency_key=str(value))
        if job.cancel_at:
            await _answered(_until_started, run, job.cancel_at)
            await _answered(run.cancel)
        if job.streamed:
            await self._read_stream(name, job, run)
        info = await _answered(run.wait)
        if (job.budget_tokens or job.cap_usd) and info.error and info.error.code == "budget_exceeded":
            self._log.add(name, Raised())
            if job.cap_usd:
                await _answered(self._client.set_tenant, job.tenant, usd_per_month=None)
            with suppress(Conflict):  # An earlier try that got no answer has resumed it.
                await _answered(run.resume, tokens=job.budget_tokens and 100 * job.budget_tokens)
            info = await _answered(run.wait)
        return info

    async def _read_stream(self, name, job, run):
        """Follow the stream across outages, and answer the run's question twice with one id."""
        texts = {}
        resets = 0
        last_id = None

        async def read_on():
            nonlocal resets, last_id
            async for event in run.stream(after=last_id):
                if event.type == "delta":
                    texts[event.path] = texts.get(event.path, "") + event.text
                elif event.type == "reset":
                    resets += bool(texts.pop(event.path, ""))
                elif event.type == "user_asked":
                    reply_id = f"reply-{name}-{event.at.timestamp() * 1000:.0f}"
                    options = {"id": reply_id, "tenant": job.tenant, "thread": job.thread}
                    for _ in range(2):
                        await _answered(self._client.submit, job.workflow, f"reply {ANSWER}", **options)
                last_id = event.id

        await _answered(read_on)
        self._log.add(name, Streamed(texts, resets))

    async def _watch_approvals(self):
        deciding = set()
        while True:
            page = await _answered(self._client.pages.approvals, limit=USERS)
            for approval in page.items:
                if approval.id not in deciding and name_in(approval.run_id) in self._jobs:
                    deciding.add(approval.id)
                    self._spawn(self._decide(approval)).add_done_callback(lambda _, id=approval.id: deciding.remove(id))
            await asyncio.sleep(0.1)

    async def _decide(self, approval):
        name = name_in(approval.run_id)
        try:
            await _answered(self._decision(name, approval))
        except NotFound:
            pass  # The store has lost the question in a failover, and will have it again.
        except Exception as error:  # noqa: BLE001 - the checker reports it, and the trial goes on
            self._log.add(name, Surprise(f"the person who decided {approval.id} met {error!r}"))

    def _decision(self, name, approval):
        client = self._client
        if approval.kind == "outcome_unknown":
            if any(isinstance(record, Write) for record in self._log.of(name)):
                return partial(client.answer, approval.id, {"paid": approval.arguments["n"]})
            self._log.add(name, Repeat(approval.id))
            return partial(client.approve, approval.id)
        if approval.kind != "tool":
            return partial(client.answer, approval.id, ANSWER)
        if self._jobs[name].rejected:
            return partial(client.reject, approval.id)
        changed = approval.arguments | {"n": approval.arguments["n"] + ANSWER}
        return partial(client.approve, approval.id, arguments=changed)


async def _until(condition):
    while not condition():  # noqa: ASYNC110 - another thread changes the condition
        await asyncio.sleep(0.02)


async def _answered(call, *arguments, **options):
    """Make the call again for as long as a part of the mesh is unavailable."""
    while True:
        with suppress(Unavailable):
            return await call(*arguments, **options)
        await asyncio.sleep(random.uniform(0.1, 0.4))


async def _until_started(run, step):
    async for event in run.events():
        if (event.type, event.path) == ("attempt_started", step):
            return
