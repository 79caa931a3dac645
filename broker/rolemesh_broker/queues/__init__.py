"""This package implements the roles' queues, on Redis or RabbitMQ. A lost or duplicated message does no harm."""
