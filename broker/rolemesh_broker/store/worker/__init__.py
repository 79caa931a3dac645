"""This package holds what workers do with the store: hold leases, write journals and use memory."""
