"""This is the entry point of `rolemesh worker`. It wires the worker to its queue, signals, probes and metrics."""

import gc
import os
import signal
import sys
import time
from itertools import chain, repeat
from pathlib import Path
from typing import NoReturn

import structlog

from rolemesh_agents.calls import spans
from rolemesh_agents.roles.loaded import LoadedRole
from rolemesh_agents.worker.celery_node import CeleryNode
from rolemesh_agents.worker.forks import prepare_for_forks
from rolemesh_agents.worker.worker import Worker
from rolemesh_broker.process.listen_address import ListenAddress
from rolemesh_broker.process.logs import configure_logs
from rolemesh_broker.process.mesh_file import for_worker, read_mesh
from rolemesh_broker.process.settings import Settings
from rolemesh_broker.process.tracing import start_tracing
from rolemesh_broker.queues.connection import check_broker
from rolemesh_broker.store.connection import Connection
from rolemesh_broker.store.requirements import inspect_store

log = structlog.get_logger()

_OBJECTS_IN_AN_ATTEMPT = 400


def main(mesh_file: Path, name: str, address: ListenAddress | None = None, *, task_events: bool = False) -> NoReturn:
    document = read_mesh(mesh_file, for_worker(name), workflows=False)
    settings = Settings.load(task_events=True) if task_events else Settings.load()
    folder, environment = Path.cwd(), dict(os.environ)  # A restart needs these as they were before any user code ran.
    configure_logs(settings, document.mesh, process="worker", role=name)
    prepare_for_forks()
    connection = Connection(settings.store_url, document.mesh.name)
    if address:  # Serve the probes first, because the handler may take minutes to load.
        from rolemesh_agents.worker.metrics import CallMetrics
        from rolemesh_broker.process.metrics import Metrics
        from rolemesh_broker.process.monitoring_server import MonitoringServer

        endpoint = MonitoringServer(address)
        log.info("listening", url=endpoint.url)
    role = LoadedRole(document, mesh_file, name)
    inspect_store(connection)  # The warnings about durability are left to the orchestrator.
    if settings.queue_url != settings.store_url:
        check_broker(settings.queue_url, role.mesh, name)
    worker = Worker(role, settings, connection)
    node = CeleryNode(worker, role, settings)
    worker.open()
    spans.use(start_tracing(document.mesh, name))
    node.start()
    drain_times = chain([settings.drain], repeat(0.0))  # A second signal does not wait.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda received, _: node.drain(signal.Signals(received).name, next(drain_times)))
    worker.last_loop_at = time.monotonic()
    if address:
        worker.on_measurements = CallMetrics(Metrics(endpoint, role.mesh, "worker", name), document.mesh, name).record
        endpoint.unhealthy = node.unhealthy
        endpoint.unready = worker.unready
    gc.freeze()
    # Below this threshold, the collector would keep rescanning the attempts in flight, which are not garbage.
    gc.set_threshold(max(gc.get_threshold()[0], _OBJECTS_IN_AN_ATTEMPT * role.spec.concurrency))
    log.info("worker ready", concurrency=role.spec.concurrency, revision=role.contract.revision)
    worker.run()
    spans.finish()
    node.close()

    # The process ends by execve or _exit, because a normal exit would wait for stuck threads.
    sys.stdout.flush()
    if worker.recycling:
        os.chdir(folder)
        os.execve(sys.executable, sys.orig_argv, environment)
    log.info("worker stopped")
    os._exit(1 if node.gave_up.is_set() else 0)
