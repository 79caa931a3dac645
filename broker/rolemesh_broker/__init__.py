"""All that talks to Redis, Celery, RabbitMQ or the archive, and what every process needs."""
