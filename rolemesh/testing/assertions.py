"""This module turns an exported run into a regression test."""

import warnings
from pathlib import Path

from rolemesh.replay.replay import replay
from rolemesh.replay.result import ReplayResult


def assert_replays(export: str | Path, mesh_file: str | Path = "mesh.yaml", *, task: str | None = None) -> ReplayResult:
    """Fail, naming the first divergence, unless today's code does what the recorded run did."""
    result = replay(export, mesh_file, task=task)
    if result.divergences:
        raise AssertionError(f"{export} diverges at {result.divergences[0]}")
    if result.status == "stopped":
        raise AssertionError(f"{export} ends before its run does. Export the run again once it has ended")
    for role, why in result.not_run.items():
        warnings.warn(f"{export} does not test role {role}, as {why}", stacklevel=2)
    return result
