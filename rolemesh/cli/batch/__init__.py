"""These modules submit and follow many runs at once, for `run`, `submit`, `wait` and `eval`."""
