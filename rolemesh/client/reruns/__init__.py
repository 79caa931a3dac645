"""These modules prepare forks and redrives, and find the writes that running work again would repeat."""
