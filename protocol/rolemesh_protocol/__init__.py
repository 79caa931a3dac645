"""This package holds what all processes share: messages, stored records, mesh.yaml and expressions. It does no I/O."""
