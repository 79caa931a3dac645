"""What becomes of ended runs: archived, brought back, redacted or deleted."""
