"""This package is one role's worker process: it claims offers, keeps their lease, and posts their results."""
