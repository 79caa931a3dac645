"""These tests check the URLs of the store and the broker, and that a restart of the store is noticed."""

import threading
from contextlib import closing

import pytest

from rolemesh.local.store.valkey import Valkey
from rolemesh_broker.process.settings import Settings, without_credentials
from rolemesh_broker.store.connection import Connection, StoreChanged, pool_parameters
from rolemesh_protocol.errors import Misconfigured


def test_passwords_reach_a_sentinel_url_whole_and_are_never_shown():
    bare = "rediss+sentinel://a:26379,b/main/3"
    url = Settings(redis_url=bare, redis_password="p@ss/+ word", redis_sentinel_password="s&cret").store_url
    given = pool_parameters(url)
    assert (given["password"], given["db"]) == ("p@ss/+ word", 3)
    assert url.endswith("?sentinel_password=s%26cret")
    assert without_credentials(url) == bare


@pytest.mark.parametrize(
    ("variable", "url", "words"),
    [
        ("redis_url", "amqp://host", "must look like"),
        ("redis_url", "redis://a:6379,b:6379/0", "must look like"),
        ("redis_url", "redis+sentinel://a:26379", "must look like"),
        ("redis_url", "redis+sentinel://a:26379,/main/0", "must look like"),
        ("redis_url", "redis+sentinel://a:26379,b:port/main/0", "must look like"),
        ("redis_url", "redis://host?ssl_cert_reqs=required", "plain text"),
        ("redis_url", "rediss://host?ssl_ca_certs=/absent.pem", "no such file"),
        ("broker_url", "amqp://user:12/hunter2@host", "Percent-encode"),
        ("broker_url", "amqps://host?verify=none", "only these options"),
    ],
)
def test_a_mistaken_url_is_refused(variable, url, words):
    with pytest.raises(Misconfigured, match=f"ROLEMESH_{variable.upper()}.*{words}") as raised:
        _ = Settings(**{"broker_url": None, variable: url}).queue_url
    assert "hunter2" not in str(raised.value)


def test_a_thread_is_told_of_another_server_before_it_writes_though_another_thread_reconnected(tmp_path):
    with Valkey(tmp_path) as store, closing(Connection(store.url, "changed")) as connection:
        connection.read(("PING",))
        store.kill()
        store.start()
        other = threading.Thread(target=connection.read, args=[("PING",)])
        other.start()
        other.join()
        with pytest.raises(StoreChanged):
            connection.read(("INCR", "count"))
        assert connection.read(("INCR", "count")) == [1]
