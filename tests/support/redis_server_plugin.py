"""A pytest plugin that puts redis-server where the embedded Valkey would be: `pytest -p tests.support.redis_server_plugin`."""

from pathlib import Path

from rolemesh.local.store import valkey
from tests.support.external import program

valkey.find_binary = lambda: Path(program("redis-server"))
