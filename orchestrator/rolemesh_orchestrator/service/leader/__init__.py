"""This package holds the leader's loop, and the duties that the loop performs besides handling inbox events."""
