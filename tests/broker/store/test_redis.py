"""These tests run on the oldest supported Redis, with TLS and a password."""

import subprocess
import sys
from contextlib import closing

import pytest

from rolemesh import Client
from rolemesh_broker.queues.message import OutgoingEnvelope
from rolemesh_broker.queues.producer import Producer
from rolemesh_broker.store.connection import Connection
from rolemesh_protocol.errors import Unavailable
from tests.broker import shared_checks
from tests.support.processes import until
from tests.support.servers import PASSWORD, Redis

pytestmark = pytest.mark.external("redis-server")


@pytest.fixture(scope="module")
def server(tmp_path_factory, tls):
    with Redis(tmp_path_factory.mktemp("redis"), tls=tls) as server:
        yield server


def test_the_server_under_test_is_7_0(server):
    assert server.admin.info()["redis_version"].startswith("7.0.")


def test_the_core_of_the_ordinary_suite_passes_on_it(pytestconfig, tmp_path):
    core = [
        "tests/orchestrator/service/test_runs.py",
        "tests/agents/models/test_budgets.py",
        "tests/orchestrator/service/inbox/test_decisions.py",
    ]
    options = ["-n0", "-p", "tests.support.redis_server_plugin", f"--basetemp={tmp_path}"]
    command = [sys.executable, "-m", "pytest", *options, *core]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_two_meshes_on_one_redis_stay_apart(server, tmp_path):
    shared_checks.assert_two_meshes_stay_apart(tmp_path, server)


@pytest.mark.parametrize("flaw", ["authority", "host name", "client certificate"])
def test_store_client_and_queue_all_refuse_flawed_tls(server, tls, flaw):
    url, why = tls.with_flaw(server.url, flaw), None if flaw == "client certificate" else "certificate verify failed"
    with closing(Connection(url, "tls")) as connection, pytest.raises(Unavailable, match=why):
        connection.read(("PING",))
    with Client("tls", url) as client, pytest.raises(Unavailable, match=why):
        client.status()
    with closing(Producer(url, "tls")) as producer, pytest.raises(Unavailable, match=why) as raised:
        producer.publish([OutgoingEnvelope("work", "r.1.1", b"{}")])
    assert PASSWORD not in str(raised.value)


def test_a_consumer_is_stalled_when_it_hangs_or_cannot_pop_but_not_when_redis_is_down(tmp_path):
    with Redis(tmp_path) as server, shared_checks.standalone_consumer(server.url) as tell:
        server.admin.set("lone:queue:work", "not a list")
        until(lambda: tell("go") > 0)
        server.admin.delete("lone:queue:work")
        until(lambda: tell("go") == 0)
        shared_checks.assert_only_a_hang_is_a_stall(tell, server)
