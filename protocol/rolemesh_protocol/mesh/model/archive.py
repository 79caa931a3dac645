"""The `archive` section of mesh.yaml is about the runs that have ended."""

from typing import Annotated

from pydantic import StringConstraints

from rolemesh_protocol.duration import Duration
from rolemesh_protocol.mesh.model.base import Section

FieldName = Annotated[str, StringConstraints(min_length=1, max_length=200)]


class Archive(Section):
    """These settings say when ended runs move to the history database, and where their bodies and files are kept."""

    url: str | None = None
    """A folder's absolute path, or `s3://BUCKET/PREFIX`, for bodies and files. By default, they are in the database."""
    after: Duration | None = None
    """How long an ended run stays in Redis, unless Redis is filling. By default, it moves after about 15 seconds."""
