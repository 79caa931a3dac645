"""Run one role or a whole workflow inside your own tests."""

from rolemesh.testing.harness import Harness

__all__ = ["Harness"]
