"""This package runs an exported run again inside one process, and compares two runs."""
