"""This package converts between typed Python values and JSON, and refuses any conversion that would lose data."""
