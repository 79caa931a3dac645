"""The kinds of node that a step compiles to."""
