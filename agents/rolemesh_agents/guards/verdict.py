"""What a guard says."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict


class Verdict(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    action: Literal["pass", "rewrite", "block", "human"]
    """Let it through, put `value` in its place, stop it, or ask a person."""
    reason: str = ""
    value: Any = None
    """For `rewrite`."""
