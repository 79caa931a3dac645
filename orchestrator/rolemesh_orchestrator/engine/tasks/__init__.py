"""This package holds a task's rules: its settings, its legal statuses, and what becomes of its results and errors."""
