"""Run one role or a whole workflow inside your own tests."""

from rolemesh.replay.replay import replay
from rolemesh.testing.harness import Harness
from rolemesh.testing.model import ScriptedModel, tool_call
from rolemesh.testing.recorded import assert_replays

__all__ = ["Harness", "ScriptedModel", "assert_replays", "replay", "tool_call"]
