"""This module puts a model's requests on the network.

aiohttp sends them, because it takes a fraction of the CPU that httpx2 does. Responses and errors have httpx2's types,
which the providers' SDKs need.
"""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Collection, Mapping
from functools import cached_property, lru_cache
from ssl import SSLContext

import aiohttp
import httpx2
from yarl import URL

from rolemesh_agents.models.providers.encoding import encodable
from rolemesh_agents.models.providers.exchange import EXCHANGE, Exchange
from rolemesh_agents.models.providers.proxies import proxy_for
from rolemesh_protocol.bounds import KIB

FRAMING_HEADERS = ("content-length", "content-encoding", "transfer-encoding")
_NETWORK_ERRORS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)
_IDLE_SECONDS = 4
"""Many servers close an idle connection after 5 s, and a request that met that close would count as billed."""
_CLOSE_SECONDS = 0.01
"""llama.cpp closes a connection after each stream, unannounced. The next request gives that close this long to come."""
_HEADER_BYTES = 100 * KIB
_BUFFERED_CHUNKS = 100
_SMALL_BODY_BYTES = 32 * KIB
"""aiohttp writes a body of this size without waiting for the network."""


class Transport(httpx2.AsyncBaseTransport):
    """This transport sends the one request of each exchange."""

    def __init__(self, headers: Mapping[str, str], sdk_headers: Collection[str]) -> None:
        self._headers = headers
        self._sdk_headers = sdk_headers
        self._session: aiohttp.ClientSession | None = None
        self._closed_by = 0.0
        self._route = lru_cache(maxsize=16)(_route)

    @cached_property
    def _tls(self) -> SSLContext:
        return httpx2.create_ssl_context()

    async def send(self, exchange: Exchange, method: str, url: httpx2.URL, content: bytes) -> httpx2.Response:
        """Send the request, and read the body unless it is an event stream."""
        if exchange.begun:
            raise httpx2.RequestError("the reply was incomplete without a second request")
        exchange.begun = True
        request, address, proxy = self._route(method, str(url))
        self._session = self._session or _new_session()
        if (pause := self._closed_by - time.monotonic()) > 0:
            await asyncio.sleep(pause)

        async def body() -> AsyncIterator[memoryview]:
            # A closed connection still sends its buffer. Without its last byte, a cancelled request cannot be billed.
            whole = memoryview(content)
            for part in (whole[:-1], whole[-1:]) if len(whole) > _SMALL_BODY_BYTES else (whole,):
                yield part
            exchange.sent = True

        try:
            answer = await self._session.request(
                method,
                address,
                data=body(),
                headers={**self._headers, **exchange.extra_headers, "content-length": str(len(content))},
                allow_redirects=False,
                proxy=proxy,
                ssl=self._tls if "https" in (address.scheme, proxy and proxy.scheme) else True,
            )
        except _NETWORK_ERRORS as error:
            exchange.fault = _as_httpx_error(error)
            raise exchange.fault from None
        exchange.response = httpx2.Response(
            answer.status, headers=answer.raw_headers, stream=_Body(answer), request=request
        )
        if not exchange.is_stream:
            exchange.content = b"".join([chunk async for chunk in exchange.chunks()])
        return exchange.response

    async def release(self, exchange: Exchange) -> None:
        """Free the exchange's connection."""
        if exchange.response is None:
            return
        if exchange.is_stream and exchange.response.headers.get("server") == "llama.cpp":
            self._closed_by = time.monotonic() + _CLOSE_SECONDS
        await exchange.response.aclose()

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        """Send an SDK's request."""
        exchange = EXCHANGE.get()
        written = {name: request.headers[name] for name in self._sdk_headers if name in request.headers}
        exchange.extra_headers = written | dict(exchange.extra_headers)
        response = await self.send(exchange, request.method, request.url, await request.aread())
        status = response.status_code
        headers = [
            (name, value) for name, value in response.headers.raw if name.decode().lower() not in FRAMING_HEADERS
        ]
        if exchange.is_stream:
            assert isinstance(response.stream, _Body)
            response.stream = _BufferedBody(response.stream)
            return httpx2.Response(status, headers=headers, content=exchange.chunks())
        if re.search(rb"\\u[dD][89a-fA-F]", exchange.content) and exchange.body is not None:
            return httpx2.Response(status, headers=headers, json=encodable(exchange.body))
        return httpx2.Response(status, headers=headers, content=exchange.content)

    async def aclose(self) -> None:
        if self._session:
            await self._session.close()


class _Body(httpx2.AsyncByteStream):
    """The body of a response as it arrives. Closing it early closes the connection, so the server stops writing."""

    def __init__(self, answer: aiohttp.ClientResponse) -> None:
        self._answer = answer

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            while chunk := await self._answer.content.readany():
                yield chunk
        except _NETWORK_ERRORS as error:
            raise _as_httpx_error(error) from None

    async def aclose(self) -> None:
        self._answer.release()


class _BufferedBody(httpx2.AsyncByteStream):
    """This body is read ahead for an SDK. When a connection breaks, aiohttp drops what has not been read yet."""

    def __init__(self, body: _Body) -> None:
        self._body = body
        self._chunks: asyncio.Queue[bytes | httpx2.TransportError] = asyncio.Queue(_BUFFERED_CHUNKS)
        self._reader = asyncio.create_task(self._read())

    async def _read(self) -> None:
        try:
            async for chunk in self._body:
                await self._chunks.put(chunk)
        except httpx2.TransportError as error:
            await self._chunks.put(error)
        await self._chunks.put(b"")

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while chunk := await self._chunks.get():
            if isinstance(chunk, Exception):
                raise chunk
            yield chunk

    async def aclose(self) -> None:
        self._reader.cancel()
        await self._body.aclose()


def _new_session() -> aiohttp.ClientSession:
    """The session adds no header, cookie, timeout or limit of its own, and reads nothing from the environment."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(),
        skip_auto_headers=("accept", "accept-encoding"),
        auto_decompress=False,
        max_line_size=_HEADER_BYTES,
        max_field_size=_HEADER_BYTES,
    )


def _route(method: str, url: str) -> tuple[httpx2.Request, URL, URL | None]:
    """Return the request that its responses name, the URL for aiohttp, and the proxy. These are slow to work out."""
    address = URL(url, encoded=True)
    return httpx2.Request(method, url), address, proxy_for(address)


def _as_httpx_error(error: Exception) -> httpx2.TransportError:
    """The new message leaves out the request's and the proxy's URLs, which may hold secrets."""
    match error:
        case aiohttp.ClientHttpProxyError():
            return httpx2.ProxyError(f"{error.status} {error.message}")
        case aiohttp.ClientResponseError():
            return httpx2.RemoteProtocolError(error.message)
        case aiohttp.ClientConnectorError():
            return httpx2.ConnectError(str(error.__cause__ or error))
        case aiohttp.ServerDisconnectedError():  # Its own message may list the reply's headers.
            return httpx2.RemoteProtocolError("the server closed the connection")
        case aiohttp.ClientConnectionError(__cause__=Exception() as cause):
            error = cause
    return httpx2.NetworkError(str(error) or type(error).__name__)
