"""Take erased data out of the embedded store's append-only file, which holds every write until it is rewritten."""

import time
from contextlib import closing

from rolemesh_broker.store.connection import Connection, translate_redis_errors
from rolemesh_protocol.errors import Unavailable


def compact_if_erased(url: str) -> None:
    """Rewrite the file, and wait for that, if a run of any mesh was deleted or redacted since the last time."""
    with closing(Connection(url, "*")) as connection, translate_redis_errors(url):
        server = connection.redis

        def persistence() -> dict[str, object]:
            """Once no rewrite is under way."""
            while (info := server.info("persistence"))["aof_rewrite_in_progress"] or info["aof_rewrite_scheduled"]:
                time.sleep(0.02)
            return dict(info)

        found = server.scan_iter(connection.keys.erased, count=10_000, _type="string")
        counts = {key: int(server.get(key)) for key in found if key.count(b":") == 1}
        if not any(counts.values()):
            return
        persistence()  # A rewrite that began earlier may still hold the data.
        server.bgrewriteaof()
        if persistence()["aof_last_bgrewrite_status"] != "ok":
            raise Unavailable("the embedded store could not rewrite its append-only file. Its log says why")
        for key, count in counts.items():
            server.decrby(key, count)
