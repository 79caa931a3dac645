"""Asking models: providers, prices and the conversation."""
