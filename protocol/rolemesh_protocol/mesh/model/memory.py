"""These sections of mesh.yaml define what agents remember across runs."""

from typing import Annotated

from pydantic import Field

from rolemesh_protocol.duration import Duration
from rolemesh_protocol.mesh.model.base import Name, Section

REMEMBER = "remember"
"""This is the name of the built-in tool that roles get if they may write memory."""

Similarity = Annotated[float, Field(ge=-1, le=1)]


class Namespace(Section):
    """A namespace holds long-term memory of one kind."""

    description: str = ""
    """What belongs in it. A model that may write to it reads this."""
    scope: str = "thread"
    """Who shares memories: `thread`, `shared` for all runs, or an expression of `metadata`, `thread`, `tenant`."""
    expires: Duration = 90 * 86400
    """How long an item is kept after it was last written."""
    max_items: Annotated[int, Field(ge=1, le=10_000)] = 1000
    """The most items in one scope. Beyond it the oldest is dropped."""
    embeddings: Name | None = None
    """An entry of `models` to search by meaning with. Default: search by words, with BM25."""
    min_similarity: Similarity = 0.2
    """With `embeddings`: an item less like the query than this is not recalled."""


class RoleMemory(Section):
    """This says what a role knows of earlier runs."""

    turns: Annotated[int, Field(ge=1, le=100)] | None = None
    """How many of the thread's latest turns the role gets. It also gets a summary of the earlier ones."""
    summary_model: Name | None = None
    """The model that writes the summary. Default: the opening words of each turn."""
    summary_tokens: Annotated[int, Field(ge=50, le=10_000)] = 500
    """The longest summary."""
    read: tuple[Name, ...] = ()
    """The entries of `memories` that it may recall from."""
    write: tuple[Name, ...] = ()
    """The entries of `memories` in which it may remember and forget."""
    recall_tokens: Annotated[int, Field(ge=50, le=100_000)] = 1000
    """The most that a model role recalls for one task, or a handler in one call."""
