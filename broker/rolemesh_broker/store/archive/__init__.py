"""This package moves ended runs between Redis and the history database, and deletes or redacts their data."""
