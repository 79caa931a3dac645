"""Each module here holds one kind of node that a step can compile to."""
