"""This package reads the leader's inbox, and applies each inbox event to its run."""
