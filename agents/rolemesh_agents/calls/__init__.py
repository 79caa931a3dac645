"""One attempt at one task. Imports neither Celery nor Redis."""
