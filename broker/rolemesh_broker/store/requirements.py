"""This module checks that a Redis server can keep Rolemesh's guarantees."""

from contextlib import suppress

import redis

from rolemesh_broker.process.settings import without_credentials
from rolemesh_broker.store.connection import Connection, translate_redis_errors
from rolemesh_protocol.errors import Misconfigured
from rolemesh_protocol.runs.records import FORMAT


def check_format(stored: bytes | None) -> None:
    if stored is not None and int(stored) > FORMAT:
        raise Misconfigured(
            f"the store holds data of format {int(stored)}, and this release reads up to {FORMAT}. Upgrade Rolemesh"
        )


def inspect_store(connection: Connection) -> list[str]:
    """Return warnings about data that the server could lose. Raise Misconfigured if it cannot be used at all."""
    where = f"Redis at {without_credentials(connection.url)}"
    info, stored_format = connection.read(("INFO",), ("GET", connection.keys.format))
    check_format(stored_format)
    if int(str(info["redis_version"]).partition(".")[0]) < 7:
        raise Misconfigured(f"{where} is version {info['redis_version']}. Rolemesh needs 7.0 or later")
    if info.get("cluster_enabled"):
        raise Misconfigured(f"{where} is a Redis Cluster, which Celery cannot use")
    if (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
        raise Misconfigured(
            f"{where} has maxmemory-policy {policy}, so it would evict Rolemesh's keys when it is full. "
            "Set maxmemory-policy to noeviction"
        )
    fix = "Set appendonly yes and appendfsync always"
    if not info.get("aof_enabled"):
        return [f"{where} has appendonly off: a restart loses every run and result since its last snapshot. {fix}"]
    fsync = "unknown"
    with translate_redis_errors(connection.url), suppress(redis.ResponseError):  # Managed services hide CONFIG.
        fsync = connection.redis.config_get("appendfsync").get("appendfsync", fsync)
    if fsync != "always":
        return [f"{where} has appendfsync {fsync}: a crash can lose the last seconds of runs and results. {fix}"]
    return []
