"""This package holds what every call of an attempt goes through: the journal, admission and suspension."""
