"""This package defines the messages that the orchestrator and the workers exchange about a task."""
