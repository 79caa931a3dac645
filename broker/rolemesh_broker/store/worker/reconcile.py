"""After a failover, a worker uses this module to find which offers the store still assigns to it."""

from rolemesh_broker.store.connection import Connection


def offers_held(connection: Connection, worker: str) -> set[str]:
    """Return the offers for which the worker has a lease, a slot of a limit or a reservation."""
    keys = connection.keys
    sets = (("SMEMBERS", key + worker) for key in (keys.leases, keys.undos, keys.calling))
    return {offer.decode() for found in connection.read(("HKEYS", keys.slots + worker), *sets) for offer in found}
