"""A role's worker as a process."""

import gc
import os
import signal
import sys
import threading
import time
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from typing import NoReturn

import structlog

from rolemesh_agents.calls import spans
from rolemesh_agents.roles.loaded import LoadedRole
from rolemesh_agents.worker.forks import prepare_for_forks
from rolemesh_agents.worker.health import unhealthy
from rolemesh_agents.worker.worker import Worker
from rolemesh_broker.process.listen_address import ListenAddress
from rolemesh_broker.process.logs import configure_logs
from rolemesh_broker.process.mesh_file import for_worker, read_mesh
from rolemesh_broker.process.settings import Settings
from rolemesh_broker.process.tracing import start_tracing
from rolemesh_broker.queues.consumer import RoleConsumer, check_broker
from rolemesh_broker.store.connection import Connection
from rolemesh_broker.store.requirements import inspect_store

log = structlog.get_logger()


def main(mesh_file: Path, name: str, address: ListenAddress | None = None) -> NoReturn:
    document, settings = read_mesh(mesh_file, for_worker(name), workflows=False), Settings.load()
    folder, environment = Path.cwd(), dict(os.environ)
    configure_logs(settings, document.mesh, process="worker", role=name)
    prepare_for_forks()
    connection = Connection(settings.store_url, document.mesh.name)
    if address:  # Before the handler, which may take minutes to load.
        from rolemesh_agents.worker.metrics import CallMetrics
        from rolemesh_broker.process.metrics import Metrics
        from rolemesh_broker.process.monitoring_server import MonitoringServer

        endpoint = MonitoringServer(address)
        log.info("listening", url=endpoint.url)
    role = LoadedRole(document, mesh_file, name)
    inspect_store(connection)  # The orchestrator reports what it can lose.
    if settings.queue_url != settings.store_url:
        check_broker(settings.queue_url, role.mesh, name)
    worker = Worker(role, settings, connection)
    consumer = RoleConsumer(settings.queue_url, role.mesh, name, worker)
    worker.on_room = consumer.wake
    worker.open()
    spans.use(start_tracing(document.mesh, name))

    consuming, gave_up = threading.Event(), threading.Event()

    def consume() -> None:
        try:
            consumer.run(f"{name}@{os.getpid()}", consuming.set)
        finally:
            gave_up.set()
            consuming.set()
            worker.drain(settings.drain)

    threading.Thread(target=consume, name="celery", daemon=True).start()
    consuming.wait()
    failover_timeout = chain([settings.drain], repeat(0.0))  # A second signal does not wait.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: worker.drain(next(failover_timeout)))
    if address:
        worker.on_readings = CallMetrics(Metrics(endpoint, role.mesh, "worker", name), document.mesh, name).record
        worker.last_loop_at = time.monotonic()
        endpoint.unhealthy, endpoint.unready = partial(unhealthy, worker, consumer, gave_up), worker.unready
    gc.freeze()
    log.info("worker ready", concurrency=role.spec.concurrency, revision=role.job.contract.revision)
    worker.run()
    spans.finish()

    # Neither of these waits for a stuck thread.
    sys.stdout.flush()
    if worker.recycling:
        os.chdir(folder)
        os.execve(sys.executable, sys.orig_argv, environment)
    log.info("worker stopped")
    os._exit(gave_up.is_set())
