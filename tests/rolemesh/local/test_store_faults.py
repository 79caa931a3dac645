"""The embedded store after a power cut, with damaged files, and on a full disk."""

import re
import shutil
import subprocess
import sys

import pytest
import redis

from rolemesh.local.store import aof
from rolemesh.local.store.valkey import Valkey
from rolemesh_protocol.errors import Unavailable
from tests.support.paths import ROOT

KEYS = 200
SINGLE = b"*3\r\n$3\r\nSET\r\n$4\r\nlate\r\n$10\r\n0123456789\r\n"
TRANSACTION = b"*1\r\n$5\r\nMULTI\r\n" + SINGLE * 2 + b"*1\r\n$4\r\nEXEC\r\n"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("written")
    with Valkey(folder, config={"appendfsync": "no"}) as valkey, redis.from_url(valkey.url) as store:
        for number in range(KEYS // 2):
            store.eval("redis.call('SET', 'a' .. ARGV[1], 'kept') redis.call('SET', 'b' .. ARGV[1], 'kept')", 0, number)
    return folder


@pytest.fixture
def folder(written, tmp_path):
    return shutil.copytree(written, tmp_path / "it's a store")


def appended_file(folder):
    (path,) = folder.glob("appendonlydir/*.incr.aof")
    return path


def values(folder):
    with Valkey(folder) as valkey, redis.from_url(valkey.url) as store:
        return store.mget(store.keys())


@pytest.mark.parametrize(
    "tail",
    [
        bytes(4096),
        TRANSACTION[:-14],
        TRANSACTION[:50] + bytes(4096),
        SINGLE[:-7] + bytes(7),
        b"*",
    ],
    ids=["zeros", "no EXEC", "torn and zeros", "zeros for a value's end", "one byte"],
)
def test_after_a_power_cut_the_store_starts_with_all_that_it_acknowledged(folder, tail):
    path = appended_file(folder)
    path.write_bytes(path.read_bytes() + tail)
    with Valkey(folder) as valkey, redis.from_url(valkey.url) as store:
        store.set("new", "kept")
    assert values(folder) == [b"kept"] * (KEYS + 1)
    assert f"unfinished write of {len(tail):,} bytes" in (folder / "valkey.log").read_text()


def test_a_write_that_is_torn_at_any_byte_is_cut_whole(folder):
    path = appended_file(folder)
    path.write_bytes(SINGLE)
    for length in range(1, len(TRANSACTION)):
        with path.open("ab") as file:
            file.write(TRANSACTION[:length] + bytes(length % 2 * 100))
        aof.cut_unfinished_write(folder)
        assert path.read_bytes() == SINGLE


@pytest.mark.parametrize("damage", [bytes(512), b"\r\n$99999999\r\n"], ids=["zeros", "a length past the end"])
def test_damage_before_the_end_is_left_to_a_person_with_a_remedy_that_works(folder, damage):
    path = appended_file(folder)
    data = path.read_bytes()
    at = data.index(b"\r\n$4\r\nkept", len(data) // 2)
    path.write_bytes(damaged := data[:at] + damage + data[at + len(damage) :])
    with pytest.raises(Unavailable, match="is damaged at byte") as refusal:
        Valkey(folder).start()
    assert path.read_bytes() == damaged
    subprocess.run(re.search("run: (.*)", str(refusal.value))[1], shell=True, check=True)
    assert values(folder) == [b"kept"] * 2 * data[:at].count(b"EXEC")


@pytest.mark.parametrize("name", ["*.base.aof", "*.manifest"])
def test_damage_to_another_file_names_no_tool_that_is_not_shipped(folder, name):
    (path,) = folder.glob(f"appendonlydir/{name}")
    path.write_bytes(path.read_bytes()[:20] + bytes(40))
    with pytest.raises(Unavailable, match="from a backup, or move it away") as refusal:
        Valkey(folder).start()
    assert "valkey-check" not in str(refusal.value)


@pytest.mark.slow
def test_a_full_disk_is_named_and_all_goes_on_once_there_is_room(tmp_path):
    private = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*private, "true"]).returncode:
        pytest.skip("needs Linux user namespaces, to mount a small file system")
    script = 'mount -t tmpfs -o size=32m none "$1" && exec "$0" -m tests.rolemesh.local.full_disk "$1"'
    subprocess.run([*private, "sh", "-c", script, sys.executable, tmp_path], cwd=ROOT, check=True)
