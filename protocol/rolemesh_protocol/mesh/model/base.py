"""This module holds what all sections of mesh.yaml share. The docstrings of fields become hints in users' editors."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, StringConstraints

Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$", max_length=64)]
Count = Annotated[int, Field(ge=1, le=10**12)]
Share = Annotated[float, Field(gt=0, le=1)]
Variable = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
"""The name of an environment variable."""
Retries = Annotated[int, Field(ge=0, le=100)]
Effect = Literal["write", "idempotent", "read"]


class Section(BaseModel):
    """This is the base class of every object in mesh.yaml. It is immutable, and refuses unknown keys."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False, defer_build=True
    )

    def has(self, key: str) -> bool:
        """Tell whether the key was written. This distinguishes `value: null` from a missing `value`."""
        return key in self.model_fields_set
