"""RabbitMQ as the broker, through py-amqp, the client that Celery uses for it."""
