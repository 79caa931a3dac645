"""This package lets you run one role or a whole workflow inside your own tests."""

from rolemesh.replay.replay import replay
from rolemesh.testing.assertions import assert_replays
from rolemesh.testing.harness import Harness
from rolemesh.testing.scripted_model import ScriptedModel, tool_call

__all__ = ["Harness", "ScriptedModel", "assert_replays", "replay", "tool_call"]
