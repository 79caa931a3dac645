"""Runs under faults. To extend it, add to workload.KINDS, faults.FAULTS or checker.CHECKS."""
