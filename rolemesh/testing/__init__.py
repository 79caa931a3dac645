"""Run one role or a whole workflow inside your own tests."""

from rolemesh.testing.harness import Harness
from rolemesh.testing.model import ScriptedModel, tool_call

__all__ = ["Harness", "ScriptedModel", "tool_call"]
