"""Jinja over JSON values: typed, strict about missing keys, deterministic and bounded."""

from rolemesh_protocol.expressions.template import Template

__all__ = ["Template"]
