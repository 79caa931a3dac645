"""This package describes ready tasks, and what they need from limits, for the dispatcher and the store."""
