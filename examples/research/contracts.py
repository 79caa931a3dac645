"""Defines the outputs of the model roles. An answer that does not fit goes back to its model with the reason."""

from typing import Annotated

from pydantic import BaseModel, Field

# Without this pattern, the evidence check would also let a role cite its own question.
SourceId = Annotated[str, Field(pattern=r"^S[1-9][0-9]?$")]


class Topic(BaseModel):
    heading: str = Field(min_length=1)
    question: str


class Outline(BaseModel):
    sections: list[Topic] = Field(min_length=1, max_length=5)


class Citation(BaseModel):
    source: SourceId
    quote: str


class Notes(BaseModel):
    evidence: list[Citation] = Field(min_length=1, max_length=8)
    claim: str
    relevant: bool


class Rejection(BaseModel):
    reason: str
    source: SourceId


class Ruling(BaseModel):
    set_aside: list[Rejection]


class Section(BaseModel):
    evidence: list[Citation] = Field(min_length=1, max_length=10)
    text: str = Field(min_length=1)
