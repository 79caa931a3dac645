"""Redaction blanks the values of named fields in a run's data, and every copy of those values in its texts."""
