"""Deliver announcements for one term, beside the leader's loop: at least once, and in order for each webhook.

An announcement leaves the store only with a commit that follows its delivery, or that files its dead letter.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import aclosing, suppress

import httpx2
import structlog

from rolemesh_broker.process.settings import Settings
from rolemesh_broker.store.leader.commit import Commit
from rolemesh_broker.store.leader.outbox import Outbox, OutboxEntry
from rolemesh_orchestrator.service.webhooks.client import DeliveryFailure, WebhookClient
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.errors import Code, RolemeshError
from rolemesh_protocol.runs.backoff import backoff
from rolemesh_protocol.runs.records import DeadLetter
from rolemesh_protocol.runs.webhook_events import WebhookEvent

log = structlog.get_logger()

TRIES = 3
"""Refusals that end an announcement, and the fewest tries that any gets."""

PATIENCE = 3600.0
"""How old an announcement gets while its receiver is away. Neither a restart nor a backlog adds to that."""

_LONGEST_WAIT = 900.0
_GRACE = 1.0
"""For requests that are under way when the term ends."""


class WebhookSender:
    def __init__(
        self, mesh: str, receivers: Sequence[WebhookClient], settings: Settings, now: Callable[[], float]
    ) -> None:
        self._mesh, self._receivers, self._settings, self._now = mesh, receivers, settings, now
        self._finished: deque[tuple[str, OutboxEntry, DeadLetter | None]] = deque()
        self._sending: set[asyncio.Task[object] | None] = set()
        self._closing = asyncio.Event()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, name="webhooks", daemon=True)
        self._thread.start()

    def save(self, commit: Commit) -> None:
        """Called by the leader's loop. Its dead letters are not announced, as that could fail in turn, for ever."""
        while self._finished:
            webhook, notice, letter = self._finished.popleft()
            commit.announced(webhook, notice.position)
            if letter:
                commit.save_dead_letter(letter)
                log.warning("dead letter", id=letter.id, code=letter.code, message=letter.message)

    def close(self) -> None:
        with suppress(RuntimeError):  # It is closed already.
            self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join(2 * _GRACE)

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve_all())

    async def _serve_all(self) -> None:
        tasks = [asyncio.create_task(self._serve(receiver)) for receiver in self._receivers]
        await self._closing.wait()
        for task in set(tasks) - self._sending:
            task.cancel()
        await asyncio.wait(tasks, timeout=_GRACE)

    async def _serve(self, receiver: WebhookClient) -> None:
        async with (
            aclosing(Outbox(self._settings.store_url, self._mesh, receiver.name)) as outbox,
            receiver.client() as http,
        ):
            while not self._closing.is_set():
                try:
                    notice = await outbox.take()
                except RolemeshError:  # The leader's loop meets the same error, and reports it.
                    await asyncio.sleep(self._settings.heartbeat_interval)
                else:
                    await self._deliver(receiver, http, outbox, notice)

    async def _deliver(
        self, receiver: WebhookClient, http: httpx2.AsyncClient, outbox: Outbox, notice: OutboxEntry
    ) -> None:
        name, tries, refusals = receiver.name, 0, 0
        message_id = "msg_" + jsonvalue.digest(f"{self._mesh} {name} {notice.position} ".encode() + notice.body)
        while miss := await self._try(receiver, http, message_id, notice):
            tries, refusals = tries + 1, refusals + miss.refused
            if refusals >= TRIES or (tries >= TRIES and self._now() - notice.at > PATIENCE):
                if await _is_withdrawn(outbox, notice):
                    return
                letter = DeadLetter(
                    id=f"webhook-{name}-{notice.position}",
                    kind="message",
                    at=self._now(),
                    code=Code.UNAVAILABLE,
                    message=f"webhook {name} did not take an announcement in {tries} tries. The last: {miss.why}",
                    envelope=notice.body.decode(errors="replace"),
                )
                self._finished.append((name, notice, letter))
                return
            if self._closing.is_set():
                return
            wait = backoff(self._settings.heartbeat_interval, tries, message_id, None) + min(
                max(miss.after, 0), _LONGEST_WAIT
            )
            log.warning("webhook failed", webhook=name, why=miss.why, tries=tries, retry_in=round(wait, 1))
            await asyncio.sleep(wait)
            if await _is_withdrawn(outbox, notice):
                return
        self._finished.append((name, notice, None))

    async def _try(
        self, receiver: WebhookClient, http: httpx2.AsyncClient, message_id: str, notice: OutboxEntry
    ) -> DeliveryFailure | None:
        self._sending.add(asyncio.current_task())
        try:
            return await receiver.send(http, message_id, WebhookEvent.model_validate(jsonvalue.loads(notice.body)))
        except Exception as error:  # noqa: BLE001  It must not end the deliveries, and its text may hold the address.
            return DeliveryFailure(f"it could not be sent ({type(error).__name__})", refused=True)
        finally:
            self._sending.discard(asyncio.current_task())


async def _is_withdrawn(outbox: Outbox, notice: OutboxEntry) -> bool:
    try:
        return not await outbox.holds(notice)
    except RolemeshError:  # The leader's loop meets the same error, and ends the term.
        return False
