"""Defines the outputs of the model roles. An answer that does not fit goes back to its model with the reason."""

from typing import Literal, Self

from pydantic import BaseModel, Field, model_validator


class Requirements(BaseModel):
    requirements: list[str] = Field(min_length=1)


class Feature(BaseModel):
    name: str
    behaviour: str


class Features(BaseModel):
    features: list[Feature] = Field(min_length=1)


class Attribute(BaseModel):
    name: str
    type: Literal["string", "integer", "number", "boolean", "datetime", "list", "object"]


class Entity(BaseModel):
    name: str
    fields: list[Attribute]


class DataModel(BaseModel):
    entities: list[Entity]


class Error(BaseModel):
    code: str
    status: int = Field(ge=400, le=599)


class ExplainedError(Error):
    when: str


class Errors(BaseModel):
    errors: list[ExplainedError]


class Endpoint(BaseModel):
    method: Literal["GET", "POST", "PUT", "PATCH", "DELETE"]
    path: str
    does: str


class Api(BaseModel):
    endpoints: list[Endpoint] = Field(min_length=1)
    entities: list[Entity]
    errors: list[Error]


class File(BaseModel):
    # With no dot in a folder's name and no leading slash, a path cannot leave its folder.
    path: str = Field(pattern=r"^([a-z0-9_]{1,60}/){0,4}[a-z0-9_]{1,60}\.py$")
    content: str

    @model_validator(mode="after")
    def compiles(self) -> Self:
        """Check the syntax. Compiling does not run the code."""
        try:
            compile(self.content, self.path, "exec", dont_inherit=True)
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise ValueError(f"{self.path} does not compile: {error}") from None
        return self


class Files(BaseModel):
    files: list[File] = Field(min_length=1, max_length=30)

    @model_validator(mode="after")
    def are_distinct_and_not_all_empty(self) -> Self:
        if len({file.path for file in self.files}) < len(self.files):
            raise ValueError("two files have the same path")
        if not any(file.content.strip() for file in self.files):
            raise ValueError("every file is empty")
        return self
