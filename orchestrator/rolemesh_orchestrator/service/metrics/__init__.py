"""The orchestrator's Prometheus metrics: observers of what is committed."""
