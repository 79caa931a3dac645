"""This package evaluates the {{ }} expressions of mesh.yaml.

They are Jinja over JSON values. They keep types, fail on missing keys, are deterministic, and have a bounded cost.
"""

from rolemesh_protocol.expressions.template import Template

__all__ = ["Template"]
