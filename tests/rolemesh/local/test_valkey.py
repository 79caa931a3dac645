"""The embedded Valkey server is durable and private, and ends with the process that started it."""

import secrets
import socket
import subprocess
import sys

import psutil
import pytest
import redis

from rolemesh.local.store.valkey import PortTaken, Valkey
from rolemesh_protocol.errors import Unavailable
from tests.support.processes import alive, until


def test_it_is_durable_and_private(tmp_path):
    with Valkey(tmp_path) as valkey, redis.from_url(valkey.url, decode_responses=True) as store:
        assert store.config_get("bind", "appendonly", "appendfsync", "maxmemory-policy", "save") == {
            "bind": "127.0.0.1",
            "appendonly": "yes",
            "appendfsync": "always",
            "maxmemory-policy": "noeviction",
            "save": "",
        }
        assert store.info()["process_id"] == valkey.pid
        with pytest.raises(redis.AuthenticationError):
            redis.from_url(f"redis://127.0.0.1:{valkey.port}").ping()
        server = psutil.Process(valkey.pid)
        assert valkey.password not in " ".join(server.cmdline())
    assert not alive(server)
    assert not [file for file in tmp_path.rglob("*.*") if valkey.password.encode() in file.read_bytes()]


def test_after_a_kill_it_comes_back_loaded_at_the_same_url(tmp_path):
    folder = tmp_path / '我的 "data" it\'s $HOME\\'
    with Valkey(folder, password='p@ss "wörd"/\\', config={"maxmemory": "64mb"}) as valkey:
        url, pid = valkey.url, valkey.pid
        redis.from_url(url).eval("for i = 1, 50000 do redis.call('SET', i, i) end", 0)
        valkey.kill()
        valkey.start()
        assert valkey.url == url
        assert valkey.pid != pid
        assert redis.from_url(url).dbsize() == 50_000
        assert redis.from_url(url).info()["maxmemory"] == 64 << 20


def test_losing_a_port_means_another_try_unless_that_port_was_asked_for(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as rival:
        taken = rival.getsockname()[1]
        unlucky, choose = [taken], secrets.choice
        monkeypatch.setattr(secrets, "choice", lambda ports: unlucky.pop() if unlucky else choose(ports))
        with Valkey(tmp_path) as valkey:
            assert not unlucky
            assert valkey.port != taken
        with pytest.raises(PortTaken, match=str(taken)):
            Valkey(tmp_path, port=taken).start()


def test_a_server_that_will_not_start_says_why(tmp_path):
    with pytest.raises(Unavailable, match="maxmemory"):
        Valkey(tmp_path, config={"maxmemory": "plenty"}).start()


OWNER = """
import os, pathlib, sys
from rolemesh.local.store.valkey import Valkey
with Valkey(pathlib.Path(sys.argv[1])) as valkey:
    if os.fork():
        print(valkey.pid, flush=True)
    sys.stdin.read()
    os._exit(0)
"""


def test_it_dies_with_its_owner_even_if_a_fork_of_the_owner_lives(tmp_path):
    argv = [sys.executable, "-c", OWNER, tmp_path]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        server = psutil.Process(int(owner.stdout.readline()))
        assert alive(server)
        owner.kill()
        until(lambda: not alive(server))
