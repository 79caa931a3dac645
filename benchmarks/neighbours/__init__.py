"""A small run beside the worst neighbour for each bound."""
