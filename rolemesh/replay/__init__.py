"""Run an export again in this process, and compare two runs."""
