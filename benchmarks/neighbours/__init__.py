"""Measures how much a very large run, the noisy neighbour, delays a small one."""
