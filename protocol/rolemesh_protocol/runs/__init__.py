"""This package defines what is stored about a run: its head, node states, history, journals and export."""
