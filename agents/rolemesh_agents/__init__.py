"""This package holds the worker, and all that it needs to run a role: models, tools, guards and memory."""
