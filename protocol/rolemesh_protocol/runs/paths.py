"""This module handles the paths that name a run's nodes, such as `draft/3/try`. Each starts with its step's name."""

ROOT = ""
"""The path of the workflow's graph of steps."""

UNDO = "!undo"
"""The path of the node that runs the `undo` tasks after a run has failed or was cancelled."""

PERSON = "!person"
"""The path of the question that a run ends in when it is handed over."""

TRY = "try"
"""Below an `on_error` node, the key of the step's own work."""

FALLBACK = "fallback"
"""Below an `on_error` node, the key of the work that replaces the step's own."""


def step_of(path: str) -> str:
    return path.partition("/")[0]


def parent_path(path: str) -> str:
    """Return the path of the node directly above. For a step, that is ROOT."""
    return path.rpartition("/")[0]
