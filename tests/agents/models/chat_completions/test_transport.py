"""A model's requests obey the environment's proxies and certificates, and nothing else in it."""

import asyncio
import base64
import gzip
import json
import socket
import ssl
import struct
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from rolemesh_agents.models.chat import ProviderError, UserMessage
from tests.support import provider as mock
from tests.support.asking import HELLO, ask, ask_all, opened
from tests.support.provider import Provider
from tests.support.servers import Certificates

RESET = struct.pack("ii", 1, 0)
"""With this value of SO_LINGER, closing a socket resets its connection."""
REPLY = {"choices": [{"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "Hi"}}]}


@pytest.mark.parametrize(
    ("host", "no_proxy", "is_direct"),
    [
        ("127.0.0.1", "127.0.0.1", True),
        ("127.0.0.1", "a.test, 127.0.0.0/8", True),
        ("127.0.0.1", "*", True),
        ("127.0.0.1", "a.test,*", True),
        ("127.0.0.1", "http://127.0.0.1", True),
        ("127.0.0.1", "https://127.0.0.1", False),
        ("127.0.0.1", "10.0.0.0/8,a.test", False),
        ("127.0.0.1", "", False),
        ("models.corp.test", "a.test, *.Corp.test", True),
        ("models.corp.test", ".corp.test", True),
        ("models.corp.test", "corp.test", True),
        ("models.corp.test", "models.corp.test:1", False),
        ("models.corp.test", "*.orp.test,orp.test,", False),
    ],
)
def test_no_proxy_takes_hosts_and_networks(proxied, monkeypatch, host, no_proxy, is_direct):
    monkeypatch.setenv("no_proxy", no_proxy)
    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *rest, **options: resolve("127.0.0.1", *rest, **options))
    with Provider(lambda _: "Direct") as model:
        reply = ask(proxied, "Proxied", base_url=model.url.replace("127.0.0.1", host))
    assert reply.text == ("Direct" if is_direct else "Proxied")


def test_a_proxys_password_is_sent_as_utf8(proxied, monkeypatch):
    monkeypatch.setenv("http_proxy", proxied.url.removesuffix("/v1").replace("//", "//zoë:5€%40@"))
    assert ask(proxied, "Hi").text == "Hi"
    login = proxied.requests[0].headers["proxy-authorization"].removeprefix("Basic ")
    assert base64.b64decode(login).decode() == "zoë:5€@"


def test_a_request_that_timed_out_unbilled_never_arrives_whole(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    text = "a" * 16_000_000  # The kernel's buffers hold less than this.

    def read_all(listener):
        with listener.accept()[0] as connection, connection.makefile("rb") as request:
            return request.read()

    async def run(listener):
        provider = opened(SimpleNamespace(url=f"http://127.0.0.1:{listener.getsockname()[1]}/v1"), timeout=0.5)
        with pytest.raises(ProviderError, match="did not answer") as raised:
            await provider.ask(replace(HELLO, turns=(UserMessage(text),)))
        received = await asyncio.to_thread(read_all, listener)
        await provider.close()
        return raised.value, received

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(10)
        error, received = asyncio.run(run(listener))
    assert not error.billed
    assert not received.endswith(b"}")


def test_a_connection_that_closes_at_once_does_not_show_the_query(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")

    async def reset(listener, delay):
        connection, _ = await asyncio.get_running_loop().sock_accept(listener)
        with connection:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, RESET)
            for _ in range(delay):  # One of these delays ends between connecting and writing.
                await asyncio.sleep(0)

    async def run(listener):
        provider = opened(SimpleNamespace(url=f"http://127.0.0.1:{listener.getsockname()[1]}/v1?key=secret"))
        for delay in range(10):
            _, error = await asyncio.gather(reset(listener, delay), provider.ask(HELLO), return_exceptions=True)
            assert (error.kind, "secret" in str(error)) == ("transient", False)
        await provider.close()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        asyncio.run(run(listener))


def test_a_socks_proxy_is_refused_by_name(server, monkeypatch):
    for name in ("http_proxy", "HTTP_PROXY", "no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("all_proxy", server.url.replace("http://", "socks5://"))
    assert "a socks5 proxy is not supported" in str(ask(server, "Hi"))
    assert not server.requests


def test_neither_a_cookie_nor_a_password_from_netrc_is_sent(server, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("default login ann password secret\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    server.script = lambda _: mock.raw(REPLY, headers={"set-cookie": "session=1"})
    ask_all(server, [HELLO] * 2, api_key_env=None, base_url=server.url.replace("127.0.0.1", "localhost"))
    assert set(server.requests[1].headers) == {"host", "content-type", "content-length", "user-agent"}


def test_a_compressed_reply_is_read(server):
    response = mock.raw(gzip.compress(json.dumps(REPLY).encode()), headers={"content-encoding": "gzip"})
    assert ask(server, response).text == "Hi"


class _Answer(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(REPLY).encode())


@pytest.mark.external("openssl")
def test_a_certificate_is_checked_for_its_authority_and_its_host(server, monkeypatch, tmp_path):
    certificates = Certificates(tmp_path)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificates.cert, certificates.key)
    monkeypatch.setenv("no_proxy", "*")
    with HTTPServer(("127.0.0.1", 0), _Answer) as secure:
        secure.socket = tls.wrap_socket(secure.socket, server_side=True)
        threading.Thread(target=secure.serve_forever, args=[0.05], daemon=True).start()
        untrusted = ask(server, "", base_url=f"https://localhost:{secure.server_port}/v1")
        monkeypatch.setenv("SSL_CERT_FILE", str(certificates.ca))
        wrong_host = ask(server, "", base_url=f"https://127.0.0.1:{secure.server_port}/v1")
        reply = ask(server, "", base_url=f"https://localhost:{secure.server_port}/v1")
        secure.shutdown()
    for error in (untrusted, wrong_host):
        assert ("CERTIFICATE_VERIFY_FAILED" in str(error), error.billed) == (True, False)
    assert reply.text == "Hi"
