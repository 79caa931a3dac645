"""Redis is the truth: runs, leases and limits live here. keys.py lists every key."""
