"""Celery's queues. They only deliver: a lost or duplicated message does no harm."""
