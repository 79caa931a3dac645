"""This pytest plugin replaces the embedded Valkey with redis-server.

Use it with `pytest -p tests.support.redis_server_plugin`.
"""

from pathlib import Path

from rolemesh.local.store import valkey
from tests.support.external import program

valkey.find_binary = lambda: Path(program("redis-server"))
