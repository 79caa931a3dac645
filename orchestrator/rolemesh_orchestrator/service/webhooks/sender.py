"""The webhook sender delivers each webhook's events in order and at least once, in a thread beside the leader's loop.

An event leaves the outbox only with a commit that follows its delivery, or that stores it as a dead letter.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import aclosing, suppress

import structlog
from httpx2 import AsyncClient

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
"""An event becomes a dead letter after this many refusals, and never with fewer tries than this."""

MAX_AGE_SECONDS = 3600.0
"""An event is retried up to this age while its receiver is away. A restart or a backlog does not extend the time."""

_LONGEST_WAIT = 900.0
_GRACE_SECONDS = 1.0
"""Requests that are in flight when the term ends get this long to finish."""


class WebhookSender:
    """A webhook sender lives for one term, and runs one asyncio task for each webhook."""

    def __init__(
        self, mesh: str, clients: Sequence[WebhookClient], settings: Settings, now: Callable[[], float]
    ) -> None:
        self._mesh = mesh
        self._settings = settings
        self._now = now
        self._finished: deque[tuple[str, OutboxEntry, DeadLetter | None]] = deque()
        self._sending: set[asyncio.Task[object] | None] = set()
        self._closing = asyncio.Event()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, args=[clients], name="webhooks", daemon=True)
        self._thread.start()

    def save(self, commit: Commit) -> None:
        """Commit the finished deliveries. Their dead letters cause no webhook events, which could fail without end."""
        while self._finished:
            webhook, entry, letter = self._finished.popleft()
            commit.remove_webhook_event(webhook, entry.position)
            if letter:
                commit.save_dead_letter(letter)
                log.warning("dead letter", id=letter.id, code=letter.code, message=letter.message)

    def close(self) -> None:
        with suppress(RuntimeError):  # The event loop may be closed already.
            self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join(2 * _GRACE_SECONDS)

    def _run(self, clients: Sequence[WebhookClient]) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve_all(clients))

    async def _serve_all(self, clients: Sequence[WebhookClient]) -> None:
        tasks = [asyncio.create_task(self._serve(client)) for client in clients]
        await self._closing.wait()
        for task in set(tasks) - self._sending:
            task.cancel()
        await asyncio.wait(tasks, timeout=_GRACE_SECONDS)

    async def _serve(self, client: WebhookClient) -> None:
        outbox = Outbox(self._settings.store_url, self._mesh, client.name)
        async with aclosing(outbox), client.open_http() as http:
            while not self._closing.is_set():
                try:
                    entry = await outbox.take()
                except RolemeshError:  # The leader's loop gets the same error, and reports it.
                    await asyncio.sleep(self._settings.heartbeat_interval)
                else:
                    await self._deliver(client, http, outbox, entry)

    async def _deliver(self, client: WebhookClient, http: AsyncClient, outbox: Outbox, entry: OutboxEntry) -> None:
        name = client.name
        tries = refusals = 0
        message_id = "msg_" + jsonvalue.digest(f"{self._mesh} {name} {entry.position} ".encode() + entry.body)
        while failure := await self._post(client, http, message_id, entry.body):
            tries += 1
            refusals += int(failure.refused)
            if refusals >= TRIES or (tries >= TRIES and self._now() - entry.at > MAX_AGE_SECONDS):
                if await _is_withdrawn(outbox, entry):
                    return
                letter = DeadLetter(
                    id=f"webhook-{name}-{entry.position}",
                    kind="message",
                    at=self._now(),
                    code=Code.UNAVAILABLE,
                    message=f"webhook {name} did not take an announcement in {tries} tries. The last: {failure.why}",
                    envelope=entry.body.decode(errors="replace"),
                )
                self._finished.append((name, entry, letter))
                return
            if self._closing.is_set():
                return
            wait = backoff(self._settings.heartbeat_interval, tries, message_id, None)
            wait += min(max(failure.retry_after, 0), _LONGEST_WAIT)
            log.warning("webhook failed", webhook=name, why=failure.why, tries=tries, retry_in=round(wait, 1))
            await asyncio.sleep(wait)
            if await _is_withdrawn(outbox, entry):
                return
        self._finished.append((name, entry, None))

    async def _post(self, client: WebhookClient, http: AsyncClient, id: str, body: bytes) -> DeliveryFailure | None:
        self._sending.add(asyncio.current_task())
        try:
            return await client.send(http, id, WebhookEvent.model_validate(jsonvalue.loads(body)))
        except Exception as error:  # noqa: BLE001  No error may end the deliveries, and its text may hold the URL.
            return DeliveryFailure(f"it could not be sent ({type(error).__name__})", refused=True)
        finally:
            self._sending.discard(asyncio.current_task())


async def _is_withdrawn(outbox: Outbox, entry: OutboxEntry) -> bool:
    """Return whether the entry has left the outbox or was replaced, as when its run is deleted or redacted."""
    try:
        return not await outbox.holds(entry)
    except RolemeshError:  # The leader's loop gets the same error, and ends the term.
        return False
