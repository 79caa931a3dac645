"""This package moves ended runs between Redis and the archive, and deletes or redacts their data."""
