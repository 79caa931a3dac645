"""This package provides what every long-lived process needs: settings, the mesh file, logs, probes and tracing."""
