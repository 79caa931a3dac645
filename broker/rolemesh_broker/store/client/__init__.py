"""This package holds what clients do with the store: submit runs, send requests and read."""
