"""Measures speed and size with default settings and metrics on, alone and beside Celery canvas and LangGraph."""
