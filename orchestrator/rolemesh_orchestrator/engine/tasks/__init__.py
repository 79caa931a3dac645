"""The rules that a task follows: its settings, its legal statuses, and what becomes of its results and errors."""
