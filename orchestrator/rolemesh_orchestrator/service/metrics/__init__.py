"""This package exports the orchestrator's Prometheus metrics. They are derived from committed batches."""
