"""Submit and inspect runs."""
