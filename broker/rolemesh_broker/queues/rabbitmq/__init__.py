"""This package implements the queues on RabbitMQ, through py-amqp."""
