"""The orchestrator: a pure engine inside a thin service."""
