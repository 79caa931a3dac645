"""This module decides whether a process exports traces. It imports OpenTelemetry only if the process does."""

import os
from typing import TYPE_CHECKING

import structlog

from rolemesh_protocol.mesh.model import Mesh

if TYPE_CHECKING:
    from rolemesh_broker.process.otlp import Tracing

log = structlog.get_logger()


def _setting(*names: str) -> str:
    return next(filter(None, (os.environ.get(f"OTEL_{name}", "").strip().lower() for name in names)), "")


def start_tracing(mesh: Mesh, service: str, *, delay: float = 1.0) -> "Tracing | None":
    """Return a tracer, or None if traces are off or misconfigured. A span waits up to `delay` s to be exported."""
    if not _setting("EXPORTER_OTLP_TRACES_ENDPOINT", "EXPORTER_OTLP_ENDPOINT"):
        return None
    if _setting("SDK_DISABLED") == "true" or "otlp" not in (_setting("TRACES_EXPORTER") or "otlp"):
        return None
    if _setting("EXPORTER_OTLP_TRACES_PROTOCOL", "EXPORTER_OTLP_PROTOCOL") == "grpc":
        log.warning("traces are off", reason="they go by OTLP over HTTP, and OTEL_EXPORTER_OTLP_PROTOCOL is grpc")
        return None
    from rolemesh_broker.process.otlp import Tracing

    content = _setting("INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT") in ("true", "span_only", "span_and_event")
    try:
        return Tracing(mesh, service, content=content, delay=None if _setting("BSP_SCHEDULE_DELAY") else delay)
    except (ValueError, OSError, RuntimeError) as error:
        log.warning("traces are off", reason=str(error))
        return None
