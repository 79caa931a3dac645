"""Tools describe themselves to models with this type, so it sits below both packages."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class ToolSchema:
    """A tool schema is what a model is told about one tool. `parameters` is a JSON Schema."""

    name: str
    description: str
    parameters: dict[str, Any]
