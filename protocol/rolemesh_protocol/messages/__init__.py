"""The messages that travel between processes, and the records that they leave."""
