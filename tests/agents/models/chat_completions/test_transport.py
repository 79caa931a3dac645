"""A model's requests obey the environment's proxies and certificates, and nothing else in it."""

import gzip
import json
import ssl
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support import provider as mock
from tests.support.asking import HELLO, ask, ask_all
from tests.support.provider import Provider
from tests.support.servers import Certificates

REPLY = {"choices": [{"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "Hi"}}]}


@pytest.mark.parametrize(
    ("no_proxy", "is_direct"),
    [("127.0.0.1", True), ("a.test, 127.0.0.0/8", True), ("*", True), ("10.0.0.0/8,a.test", False), ("", False)],
)
def test_no_proxy_takes_hosts_and_networks(proxied, monkeypatch, no_proxy, is_direct):
    monkeypatch.setenv("no_proxy", no_proxy)
    with Provider(lambda _: "Direct") as model:
        reply = ask(proxied, "Proxied", base_url=model.url)
    assert reply.text == ("Direct" if is_direct else "Proxied")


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
