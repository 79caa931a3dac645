"""The orchestrator: stand by until there is no leader, lead, and start again from the store after any error."""

import os
import socket
import threading
import time
from contextlib import ExitStack, closing, suppress
from typing import TYPE_CHECKING

import structlog

from rolemesh_broker.process.settings import Settings
from rolemesh_broker.queues.message import Publisher
from rolemesh_broker.store.archive.files import folder_for
from rolemesh_broker.store.connection import Connection
from rolemesh_broker.store.leader.commit import Commit
from rolemesh_broker.store.leader.store import LeadershipLost, LeaderStore
from rolemesh_broker.store.requirements import inspect_store
from rolemesh_orchestrator.engine.compiler import CompiledMesh
from rolemesh_orchestrator.service.archive.archiver import Archiver
from rolemesh_orchestrator.service.leader.term import Term
from rolemesh_orchestrator.service.observers import Observer
from rolemesh_protocol import ids
from rolemesh_protocol.errors import RolemeshError, Unavailable
from rolemesh_protocol.mesh.definition import Definition
from rolemesh_protocol.mesh.model import Mesh

if TYPE_CHECKING:
    from rolemesh_orchestrator.service.webhooks.sender import WebhookSender

log = structlog.get_logger()

_LONGEST_STEP = 120.0
"""A leader whose loop has been stuck for this long lets a standby take over."""


class Orchestrator:
    def __init__(self, mesh: Mesh, settings: Settings, publisher: Publisher | None) -> None:
        """With no publisher, the queues are in the store."""
        self._mesh, self._settings, self._publisher = mesh, settings, publisher
        if mesh.webhooks:  # Otherwise the HTTP client is never loaded.
            from rolemesh_orchestrator.service.webhooks.client import WebhookClient

            self._receivers = [WebhookClient(name, webhook, os.environ) for name, webhook in mesh.webhooks.items()]
        if mesh.archive:  # So that a standby, too, fails at its start.
            folder_for(mesh.archive.url, mesh.name)
        self._plan = CompiledMesh(Definition.of(mesh).encode())
        self.name = f"{socket.gethostname()}-{os.getpid()}-{ids.new_id()[:4]}"
        self._store = LeaderStore(Connection(settings.store_url, mesh.name), self.name, settings)
        self._stopping = threading.Event()
        self._progress = self._turned = time.monotonic()
        self._in_touch = False
        self.observers: list[Observer] = []
        """Add to these before `run`."""

    def stop(self) -> None:
        self._stopping.set()

    def unhealthy(self) -> str | None:
        """The loop also turns on a standby, and while it waits for the store."""
        stuck = time.monotonic() - max(self._progress, self._turned)
        return f"the orchestrator's loop has been stuck for {stuck:.0f} s" if stuck > _LONGEST_STEP else None

    def unready(self) -> str | None:
        return "stopping" if self._stopping.is_set() else None if self._in_touch else "waiting for the store"

    def run(self) -> None:
        """Until `stop`. A store that is away at the start is an error; later it is waited for."""
        for warning in inspect_store(self._store.connection):
            log.warning("the store can lose data", detail=warning)
        threading.Thread(target=self._renew, name="leadership", daemon=True).start()
        log.info("orchestrator ready", name=self.name)
        trouble = None
        try:
            while not self._stopping.is_set():
                self._turned = time.monotonic()
                try:
                    leading, self._in_touch = self._store.begin_term(), True
                    if leading:
                        trouble = None
                        self._lead()
                except LeadershipLost:
                    log.warning("no longer the leader")
                except Unavailable as error:
                    self._in_touch = False
                    if trouble != str(error):
                        log.warning("waiting for the store", error=(trouble := str(error)))
                self._stopping.wait(self._settings.heartbeat_interval / 4)
        finally:
            self._stopping.set()
            with suppress(RolemeshError):
                self._store.resign()
            self._store.close()

    def _lead(self) -> None:
        self._progress = time.monotonic()
        with ExitStack() as stack:
            term = stack.enter_context(
                closing(Term(self._mesh, self._plan, self._store, self._publisher, self._settings, self.observers))
            )
            courier = stack.enter_context(closing(self._courier())) if self._mesh.webhooks else None
            archivist = stack.enter_context(closing(Archiver(self._mesh, self.name, self._store)))
            log.info("leading", epoch=self._store.epoch)
            while not self._stopping.is_set():
                term.step(courier.save if courier else None)
                archivist.between_batches()
                self._progress = time.monotonic()
            self._store.wait_for_commit()
        if courier:  # So that a clean stop repeats no delivery.
            commit = Commit(self._store.keys)
            courier.save(commit)
            self._store.commit(commit)

    def _courier(self) -> "WebhookSender":
        from rolemesh_orchestrator.service.webhooks.sender import WebhookSender

        return WebhookSender(self._mesh.name, self._receivers, self._settings, self._store.now)

    def _renew(self) -> None:
        """Apart from the loop, so that one long batch does not cost the leadership."""
        while not self._stopping.wait(self._settings.heartbeat_interval):
            if time.monotonic() - self._progress < _LONGEST_STEP:
                with suppress(RolemeshError):  # The loop meets the same error, and reports it.
                    self._store.renew()
