"""This is the entry point of the orchestrator's process. It sets up logs, metrics, tracing and signals."""

import gc
import signal
from contextlib import ExitStack, closing
from pathlib import Path

import structlog

from rolemesh_broker.process.listen_address import ListenAddress
from rolemesh_broker.process.logs import configure_logs
from rolemesh_broker.process.mesh_file import for_orchestrator, read_mesh
from rolemesh_broker.process.settings import Settings
from rolemesh_broker.process.tracing import start_tracing
from rolemesh_orchestrator.service.orchestrator import Orchestrator
from rolemesh_orchestrator.service.tracing import SpanRecorder

log = structlog.get_logger()


def main(mesh_file: Path, address: ListenAddress | None = None) -> None:
    mesh = read_mesh(mesh_file, for_orchestrator).mesh
    settings = Settings.load()
    configure_logs(settings, mesh, process="orchestrator")
    with ExitStack() as at_exit:
        producer = None
        if settings.queue_url != settings.store_url:
            from rolemesh_broker.queues.producer import Producer

            producer = at_exit.enter_context(closing(Producer(settings.queue_url, mesh.name)))
        orchestrator = Orchestrator(mesh, settings, producer)
        if address:
            from rolemesh_broker.process.monitoring_server import MonitoringServer
            from rolemesh_orchestrator.service.metrics.serve import serve

            server = MonitoringServer(address)
            serve(server, orchestrator, mesh, settings)
            log.info("listening", url=server.url)
        if tracing := start_tracing(mesh, "orchestrator"):
            orchestrator.is_traced = tracing.samples
            orchestrator.observers.append(SpanRecorder(tracing))
            at_exit.callback(tracing.flush)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: orchestrator.stop())
        # A batch makes many objects that live long. At its default threshold, the collector would keep rescanning them.
        gc.freeze()
        gc.set_threshold(20_000)
        orchestrator.run()
