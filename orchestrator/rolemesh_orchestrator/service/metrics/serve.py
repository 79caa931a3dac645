"""Put the orchestrator's metrics on an endpoint."""

from rolemesh_broker.process.metrics import Metrics
from rolemesh_broker.process.monitoring_server import MonitoringServer
from rolemesh_broker.process.settings import Settings
from rolemesh_orchestrator.service.metrics.counters import EventCounters
from rolemesh_orchestrator.service.metrics.gauges import MeshGauges
from rolemesh_orchestrator.service.orchestrator import Orchestrator
from rolemesh_protocol.mesh.model import Mesh


def serve(endpoint: MonitoringServer, orchestrator: Orchestrator, mesh: Mesh, settings: Settings) -> None:
    metrics, gauges = Metrics(endpoint, mesh.name, "orchestrator"), MeshGauges(mesh, max(settings.failover_timeout, 5))
    metrics.registry.register(gauges)
    orchestrator.observers += (EventCounters(mesh, metrics), gauges)
    endpoint.unhealthy, endpoint.unready = orchestrator.unhealthy, orchestrator.unready
