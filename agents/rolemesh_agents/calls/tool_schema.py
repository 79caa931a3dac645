"""This module defines what a model is told about a tool. It is here because `models` and `tools` both import it."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class ToolSchema:
    """A tool schema is what a model is told about one tool. `parameters` is a JSON Schema."""

    name: str
    description: str
    parameters: dict[str, Any]
