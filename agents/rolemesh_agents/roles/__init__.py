"""This package loads a role, and runs one attempt of its handler or model. It imports neither Celery nor Redis."""
