"""This package holds the HTTP API's routes, which are all under /v1."""
