"""This package archives, restores, redacts and deletes runs that have ended."""
