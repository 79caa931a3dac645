"""The local stack runs a whole mesh on one machine, with an embedded store and supervised processes."""

from rolemesh.local.stack import Stack, attach

__all__ = ["Stack", "attach"]
