"""This package talks to Redis, Celery, RabbitMQ and the archive, and provides what every process needs."""
