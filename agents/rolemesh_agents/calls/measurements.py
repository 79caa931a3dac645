"""What an attempt measures about its calls. Readings leave with its outcome, so a child process's count too."""

from typing import Literal, NamedTuple


class Measurement(NamedTuple):
    kind: Literal["tool_call", "context_use", "model_error", "invalid_reply", "limit_passed", "limit_wait"]
    name: str
    """Of a tool, model or limit in mesh.yaml."""
    value: float = 1
    outcome: str = ""
    """One of a few words of ours."""
