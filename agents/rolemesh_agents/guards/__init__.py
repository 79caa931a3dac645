"""This package checks what goes into a role and what comes out of it."""
