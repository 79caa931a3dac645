"""This module connects an orchestrator's metrics and health checks to a monitoring server."""

from rolemesh_broker.process.metrics import Metrics
from rolemesh_broker.process.monitoring_server import MonitoringServer
from rolemesh_broker.process.settings import Settings
from rolemesh_orchestrator.service.metrics.counters import EventCounters
from rolemesh_orchestrator.service.metrics.gauges import MeshGauges
from rolemesh_orchestrator.service.orchestrator import Orchestrator
from rolemesh_protocol.mesh.model import Mesh


def serve(server: MonitoringServer, orchestrator: Orchestrator, mesh: Mesh, settings: Settings) -> None:
    metrics = Metrics(server, mesh.name, "orchestrator")
    gauges = MeshGauges(mesh, lifetime=max(settings.failover_timeout, 5))
    metrics.registry.register(gauges)
    orchestrator.observers += (EventCounters(mesh, metrics), gauges)
    server.unhealthy = orchestrator.unhealthy
    server.unready = orchestrator.unready
