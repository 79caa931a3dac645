"""What a store that may have lost its last writes believes of a worker."""

from rolemesh_broker.store.connection import Connection


def offers_held(connection: Connection, worker: str) -> set[str]:
    """The offers for which it has a lease, a limit's slot or a reservation."""
    keys = connection.keys
    sets = (("SMEMBERS", key + worker) for key in (keys.leases, keys.undos, keys.calling))
    return {offer.decode() for found in connection.read(("HKEYS", keys.slots + worker), *sets) for offer in found}
