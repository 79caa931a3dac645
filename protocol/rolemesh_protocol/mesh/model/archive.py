"""The `archive` section of mesh.yaml says where ended runs go when they leave Redis."""

from typing import Annotated

from pydantic import StringConstraints

from rolemesh_protocol.duration import Duration
from rolemesh_protocol.mesh.model.base import Section

FieldName = Annotated[str, StringConstraints(min_length=1, max_length=200)]


class Archive(Section):
    """The archive is a folder or an S3 bucket that keeps ended runs until their retention is over."""

    url: str
    """A folder's absolute path, or `s3://BUCKET/PREFIX`. Credentials come from the AWS variables."""
    after: Duration = 3600
    """How long an ended run stays in Redis."""
