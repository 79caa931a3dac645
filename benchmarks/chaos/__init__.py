"""Checks runs under injected faults. To extend it, add to workload.KINDS, the tables in faults, or checker.CHECKS."""
