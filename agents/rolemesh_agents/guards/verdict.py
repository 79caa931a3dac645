"""This module defines Verdict, a guard's decision to pass, rewrite or block a value, or to ask a person."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, model_validator


class Verdict(BaseModel):
    # A verdict is a guard's decision about one value. A docstring here would become part of its JSON Schema,
    # and so change the prompt of every model role that has it as its output.
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    action: Literal["pass", "rewrite", "block", "human"]
    """Let it through, put `value` in its place, stop it, or ask a person."""
    reason: str = ""
    value: Any = None
    """For `rewrite`."""

    @model_validator(mode="after")
    def _rewrite_has_a_value(self) -> Self:
        if self.action == "rewrite" and "value" not in self.model_fields_set:
            raise ValueError("`rewrite` needs the `value` that takes the old one's place")
        return self
