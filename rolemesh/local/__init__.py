"""A whole mesh on one machine: an embedded store and supervised processes."""
