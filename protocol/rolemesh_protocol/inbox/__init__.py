"""This package defines the inbox, the stream through which clients and workers tell the leader what has happened."""
