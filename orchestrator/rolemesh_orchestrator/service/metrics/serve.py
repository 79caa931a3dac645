"""Put the orchestrator's metrics on an endpoint."""

from rolemesh_broker.process.endpoint import Endpoint
from rolemesh_broker.process.metrics import Metrics
from rolemesh_broker.process.settings import Settings
from rolemesh_orchestrator.service.metrics.counters import Counters
from rolemesh_orchestrator.service.metrics.gauges import Gauges
from rolemesh_orchestrator.service.orchestrator import Orchestrator
from rolemesh_protocol.mesh.model import Mesh


def serve(endpoint: Endpoint, orchestrator: Orchestrator, mesh: Mesh, settings: Settings) -> None:
    metrics, gauges = Metrics(endpoint, mesh.name, "orchestrator"), Gauges(mesh, max(settings.patience, 5))
    metrics.registry.register(gauges)
    orchestrator.observers += (Counters(mesh, metrics), gauges)
    endpoint.unhealthy, endpoint.unready = orchestrator.unhealthy, orchestrator.unready
