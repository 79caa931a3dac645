"""This module holds the HTTP client that every SDK sends through.

SDKs read keys, accounts and headers from the environment, and some retry or continue by themselves. So they are never
given the key, every header is written here, and each call gets one request, with no redirect.
"""

import base64
import json
import re
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import httpx2

from rolemesh_agents.models.chat import FailureKind, ProviderError
from rolemesh_protocol.errors import Misconfigured
from rolemesh_protocol.mesh.model.resources import Model

_HOSTED = {
    "openai": "https://api.openai.com/v1",
    "anthropic": "https://api.anthropic.com",
    "google": "https://generativelanguage.googleapis.com",
}
_KEY_HEADERS = {"anthropic": "x-api-key", "google": "x-goog-api-key"}
_OPENAI_ACCOUNT = {"openai-organization": "OPENAI_ORG_ID", "openai-project": "OPENAI_PROJECT_ID"}
_REQUESTS_PER_POOL = 4
"""A pool looks at all of its connections twice for each request, so many small pools cost less than one."""
_LONGEST_MESSAGE = 400


@dataclass
class Exchange:
    """An exchange records what one call did on the network."""

    begun: bool = False
    sent: bool = False
    response: httpx2.Response | None = None
    content: bytes = b""
    fault: httpx2.HTTPError | None = None

    @cached_property
    def body(self) -> Any:
        """The reply as JSON, or None."""
        try:
            return json.loads(self.content.decode("utf-8-sig", "replace"))
        except (ValueError, RecursionError):
            return None

    async def trace(self, event: str, _: object) -> None:
        self.sent = self.sent or event.endswith("send_request_body.complete")


EXCHANGE: ContextVar[Exchange] = ContextVar("exchange")


class HttpClient(httpx2.AsyncClient):
    """This client sends one model's requests, and keeps its key out of error messages."""

    def __init__(self, name: str, spec: Model, key: str | None, environ: Mapping[str, str]) -> None:
        url = _address(name, spec)
        self._tls = httpx2.create_ssl_context()
        super().__init__(verify=self._tls, timeout=None)
        self._pools: dict[httpx2.AsyncClient, int] = {}
        """The clients that really send, each with its number of requests in flight."""
        self.address = url.copy_with(username=None, password=None)
        self._subject = f"model '{name}' at {url.netloc.decode()}"
        self._sent_headers = {"content-type": "application/json", "user-agent": "rolemesh"}
        login = base64.b64encode(f"{url.username}:{url.password}".encode()).decode() if url.userinfo else None
        self._secrets = [secret for secret in (key, login, url.password) if secret]
        if login:
            self._sent_headers["authorization"] = f"Basic {login}"
        if key and spec.provider in _KEY_HEADERS:
            self._sent_headers[_KEY_HEADERS[spec.provider]] = key
        elif key:
            self._sent_headers["authorization"] = f"Bearer {key}"
        if spec.provider == "anthropic":
            self._sent_headers["anthropic-version"] = "2023-06-01"
        if spec.provider == "openai" and not spec.base_url:
            self._sent_headers |= {header: environ[var] for header, var in _OPENAI_ACCOUNT.items() if environ.get(var)}

    def url_of(self, endpoint: str) -> httpx2.URL:
        """The endpoint's URL below the model's address, whose query is kept."""
        path, mark, query = self.address.raw_path.partition(b"?")
        return self.address.copy_with(raw_path=b"%b/%b%b%b" % (path.rstrip(b"/"), endpoint.encode(), mark, query))

    async def send(self, request: httpx2.Request, **_: Any) -> httpx2.Response:
        response = await self.send_once(request.method, request.url, await request.aread())
        exchange = EXCHANGE.get()
        if re.search(rb"\\u[dD][89a-fA-F]", exchange.content) and exchange.body is not None:
            return httpx2.Response(response.status_code, json=encodable(exchange.body), request=response.request)
        return response

    async def send_once(self, method: str, url: httpx2.URL, content: bytes) -> httpx2.Response:
        exchange = EXCHANGE.get()
        if exchange.begun:
            raise httpx2.RequestError("the reply was incomplete without a second request")
        exchange.begun = True
        extensions = {"trace": exchange.trace}
        request = httpx2.Request(method, url, content=content, headers=self._sent_headers, extensions=extensions)
        pool = self._free_pool()
        self._pools[pool] += 1
        try:
            response = exchange.response = await pool.send(request, stream=True, follow_redirects=False)
            try:
                exchange.content = await response.aread()
            finally:
                await response.aclose()
        except httpx2.HTTPError as fault:
            exchange.fault = fault
            raise
        finally:
            self._pools[pool] -= 1
        return response

    def _free_pool(self) -> httpx2.AsyncClient:
        """The first pool with room, so that a quiet model keeps using the same connections."""
        pool = next((pool for pool, busy in self._pools.items() if busy < _REQUESTS_PER_POOL), None)
        if pool is None:
            pool = httpx2.AsyncClient(verify=self._tls, timeout=None)
            self._pools[pool] = 0
        return pool

    async def aclose(self) -> None:
        for pool in list(self._pools):
            await pool.aclose()
        await super().aclose()

    def error(self, kind: FailureKind, what: str, *, after: float | None = None, billed: bool = False) -> ProviderError:
        for secret in self._secrets:
            what = what.replace(secret, "[hidden]").replace(secret.replace("/", "\\/"), "[hidden]")
        what = " ".join(encodable(what[:_LONGEST_MESSAGE]).split())
        return ProviderError(kind, f"{self._subject} {what}", after=after, billed=billed)


def encodable(value: Any) -> Any:
    """JSON with each lone surrogate replaced by U+FFFD. SDKs and servers both reject them."""
    if isinstance(value, str):
        return value if value.isascii() else value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, dict):
        return {encodable(key): encodable(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [encodable(inner) for inner in value]
    return value


def _address(name: str, spec: Model) -> httpx2.URL:
    try:
        url = httpx2.URL(spec.base_url or _HOSTED.get(spec.provider, ""))
    except httpx2.InvalidURL:
        url = httpx2.URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise Misconfigured(f"model '{name}' needs a base_url such as http://localhost:11434/v1")
    return url
