"""One role's worker: claims, leases, replies and draining."""
