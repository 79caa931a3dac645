"""Checks on what goes into and out of a role."""
