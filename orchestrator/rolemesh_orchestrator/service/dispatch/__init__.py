"""Dispatch keeps a ticket for each ready task, and decides when the task is offered to a worker."""
