"""This package is the orchestrator. Its `engine` decides what runs do next, and its `service` does the I/O."""
