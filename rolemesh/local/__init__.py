"""A whole mesh on one machine: an embedded store and supervised processes."""

from rolemesh.local.stack import Stack, attach

__all__ = ["Stack", "attach"]
