"""All that talks to Redis, Celery or kombu."""
