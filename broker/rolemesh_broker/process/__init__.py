"""What every long-lived process needs: its settings, mesh file, logs, probes, metrics and tracer."""
