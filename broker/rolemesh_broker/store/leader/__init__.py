"""This package holds what the leading orchestrator does with the store: elect, read events and commit."""
