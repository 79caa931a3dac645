"""This package loads runs from the store, caches them in the leader's process, and saves their changes."""
