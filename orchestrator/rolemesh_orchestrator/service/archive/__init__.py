"""This package moves, restores, redacts and deletes runs that have ended."""
