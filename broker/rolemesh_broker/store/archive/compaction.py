"""This module removes erased data from the embedded store's append-only file, which keeps every write until then."""

import time
from contextlib import closing

from rolemesh_broker.store.connection import Connection, translate_redis_errors
from rolemesh_protocol.errors import Unavailable


def compact_if_erased(url: str) -> None:
    """Have the server rewrite its file if any mesh has deleted or redacted a run since the last time, and wait."""
    with closing(Connection(url, "*")) as connection, translate_redis_errors(url):
        server = connection.redis

        def wait_until_idle() -> dict[str, object]:
            """Return the server's persistence info, once no rewrite of the file is running."""
            while (info := server.info("persistence"))["aof_rewrite_in_progress"] or info["aof_rewrite_scheduled"]:
                time.sleep(0.02)
            return dict(info)

        found = server.scan_iter(connection.keys.erased, count=10_000, _type="string")
        counts = {key: int(server.get(key)) for key in found if key.count(b":") == 1}
        if not any(counts.values()):
            return
        wait_until_idle()  # A rewrite that began earlier may still hold the data.
        server.bgrewriteaof()
        if wait_until_idle()["aof_last_bgrewrite_status"] != "ok":
            raise Unavailable("the embedded store could not rewrite its append-only file. Its log says why")
        for key, count in counts.items():
            server.decrby(key, count)
