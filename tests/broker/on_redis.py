"""A pytest plugin that puts redis-server where the embedded Valkey would be: `pytest -p tests.broker.on_redis`."""

from pathlib import Path

from rolemesh.local import valkey
from tests.external import program

valkey.find_binary = lambda: Path(program("redis-server"))
