"""The same diamond on Rolemesh and on its peers."""
