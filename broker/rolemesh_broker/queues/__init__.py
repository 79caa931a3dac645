"""The roles' queues, on Redis or RabbitMQ. They only deliver: a lost or duplicated message does no harm."""
