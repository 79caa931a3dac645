"""Memory across runs. Only roles that use it import it."""
