"""This module holds the HTTP client that every provider sends through.

SDKs read keys, accounts and headers from the environment, and some retry or continue by themselves. So they are never
given the key, every header is written here, and each call gets one request, with no redirect.
"""

import asyncio
import base64
import json
import re
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import replace

import httpx2

from rolemesh_agents.models.chat import Chat, FailureKind, ProviderError, Reply, UserMessage
from rolemesh_agents.models.providers import failures
from rolemesh_agents.models.providers.encoding import encodable
from rolemesh_agents.models.providers.exchange import EXCHANGE, Exchange
from rolemesh_agents.models.providers.transport import FRAMING_HEADERS, Transport
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.errors import Misconfigured
from rolemesh_protocol.mesh.model.resources import Model

_OPENAI = "https://api.openai.com/v1"
_OPENAI_ACCOUNT = {"openai-organization": "OPENAI_ORG_ID", "openai-project": "OPENAI_PROJECT_ID"}
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_LONGEST_WAIT = 2 * 3600
"""A longer Retry-After means a daily quota. Azure also asks for a day if one request exceeds the minute's quota."""
_LONGEST_MESSAGE = 400
_SHORT_SECRET = 8
"""A shorter secret, such as the header value `1`, is hidden only where it stands as a word."""


class HttpClient(httpx2.AsyncClient):
    """This client sends one model's requests, classifies their failures, and keeps secrets out of error messages."""

    def __init__(
        self,
        name: str,
        spec: Model,
        key: str | None,
        environ: Mapping[str, str],
        *,
        address: str | None = None,
        key_header: str | None = None,
        sdk_headers: Collection[str] = (),
    ) -> None:
        """`address` is the default `base_url`. `sdk_headers` are the only headers that an SDK may write."""
        url = _address(name, spec.base_url or address or (_OPENAI if spec.provider == "openai" else ""))
        self.address = url.copy_with(username=None, password=None)
        self.origin = jsonvalue.fingerprint([spec.provider, str(self.address), spec.model])
        """It is stored with each reply, because a reply's signatures mean nothing to another model."""
        self._spec = spec
        self._subject = f"model '{name}' at {url.netloc.decode()}"
        headers = {"content-type": "application/json", "user-agent": "rolemesh"}
        login = base64.b64encode(f"{url.username}:{url.password}".encode()).decode() if url.userinfo else None
        self._secrets = [secret for secret in (key, login, url.password) if secret]
        if login:
            headers["authorization"] = f"Basic {login}"
        if key and key_header:
            headers[key_header] = key
        elif key:
            headers["authorization"] = f"Bearer {key}"
        if spec.provider == "openai" and not spec.base_url:
            headers |= {header: environ[var] for header, var in _OPENAI_ACCOUNT.items() if environ.get(var)}
        self._sender = Transport(headers, sdk_headers)
        super().__init__(transport=self._sender, timeout=None)

    def url_of(self, endpoint: str) -> httpx2.URL:
        """The endpoint's URL below the model's address, whose query is kept."""
        path, mark, query = self.address.raw_path.partition(b"?")
        return self.address.copy_with(raw_path=b"%b/%b%b%b" % (path.rstrip(b"/"), endpoint.encode(), mark, query))

    async def call(self, chat: Chat, work: Callable[[Exchange], Awaitable[Reply]]) -> Reply:
        """Run `work`, which sends the chat in one request, within the model's timeout. Raises only ProviderError."""
        self._check_attachments(chat)
        exchange = Exchange(self._checked_headers(self._spec.headers | chat.settings.headers))
        token = EXCHANGE.set(exchange)
        try:
            async with asyncio.timeout(self._spec.timeout):
                reply = await work(exchange)
            if exchange.response is not None:
                exchange.response.raise_for_status()
            return replace(reply, headers=exchange.headers)
        except ProviderError as error:
            failure = error
        except Exception as error:  # noqa: BLE001 - given a malformed body, SDKs raise errors of every kind
            failure = self._failure(error, exchange, chat)
        finally:
            EXCHANGE.reset(token)
            await self._sender.release(exchange)
        failure.headers = exchange.headers
        failure.usage = failure.usage or exchange.usage
        # Raised out here so that an SDK's error, which may quote the key, is not its context.
        raise failure

    async def post_json(self, exchange: Exchange, url: httpx2.URL, content: bytes) -> None:
        """Send a request of our own, inside `call`. It skips the URL, header and cookie handling that SDKs need."""
        response = await self._sender.send(exchange, "POST", url, content)
        response.raise_for_status()

    def error(self, kind: FailureKind, what: str, *, after: float | None = None, billed: bool = False) -> ProviderError:
        """An error about this model, in which `what` is shortened and holds no secret."""
        return ProviderError(kind, self._describe(what, EXCHANGE.get(None)), after=after, billed=billed)

    def _describe(self, what: str, exchange: Exchange | None) -> str:
        values = exchange.extra_headers.values() if exchange else self._spec.headers.values()
        # A server may quote only the token of a value such as "Bearer TOKEN".
        secrets = {*self._secrets, *values, *(value.rpartition(" ")[2] for value in values)} - {""}
        spellings = {form for one in secrets for form in (one, one.replace("/", "\\/"), json.dumps(one)[1:-1])}
        for secret in sorted(spellings, key=len, reverse=True):
            if len(secret) >= _SHORT_SECRET or secret in self._secrets:
                what = what.replace(secret, "[hidden]")
            else:
                what = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "[hidden]", what)
        return " ".join([self._subject, *encodable(what[:_LONGEST_MESSAGE]).split()])

    def _check_attachments(self, chat: Chat) -> None:
        for turn in chat.turns:
            for kind in (one.media_type for one in turn.attachments) if isinstance(turn, UserMessage) else ():
                if not kind.startswith("image/") and kind != "application/pdf":
                    raise self.error("unusable", f"cannot take an attachment of type {kind}. Send an image or a PDF")

    def _checked_headers(self, given: Mapping[str, str]) -> dict[str, str]:
        """The HTTP library would refuse a bad header too, but its error quotes the value."""
        headers = {name.lower(): value.strip() for name, value in given.items()}
        for name, value in headers.items():
            if not _HEADER_NAME.fullmatch(name):
                raise self.error("unusable", "has a name in `headers` that HTTP does not allow. Write `Name: value`")
            if name in FRAMING_HEADERS:
                raise self.error("unusable", f"cannot take the header {name}, which describes the body. Remove it")
            if not (value.isascii() and value.isprintable()):
                raise self.error("unusable", f"cannot send the header {name}: its value must be one line of ASCII")
        return headers

    def _failure(self, error: Exception, exchange: Exchange, chat: Chat) -> ProviderError:
        response = exchange.response
        if response is not None and not response.is_success:
            return self._refusal(response.status_code, exchange, chat)
        cause = exchange.fault or error
        reported = failures.error_in(exchange.reported or exchange.body)
        if isinstance(error, TimeoutError):
            return self.error("transient", f"did not answer within {self._spec.timeout:g}s", billed=exchange.sent)
        if isinstance(cause, httpx2.ProxyError):
            return self.error("transient", f"cannot be reached: the proxy refused the connection with {cause}")
        if isinstance(cause, httpx2.HTTPError) and (cause is exchange.fault or exchange.is_stream):
            what = "broke off its reply" if exchange.sent else "cannot be reached"
            return self.error("transient", f"{what}: {str(cause) or type(cause).__name__}", billed=exchange.sent)
        if response is None:
            return failures.BadRequest("unusable", str(self.error("unusable", f"cannot take this request: {error}")))
        why = reported.get("message")
        if not why:
            why = (
                cause if isinstance(cause, failures.Unfinished) else exchange.content.decode(errors="replace") or cause
            )
        kind = "bad_sample" if isinstance(cause, failures.BrokenCall) else failures.classify(200, reported)
        return self.error(kind, f"sent no finished reply: {why}", after=failures.retry_after({}, reported), billed=True)

    def _refusal(self, status: int, exchange: Exchange, chat: Chat) -> ProviderError:
        reported = failures.error_in(exchange.body)
        kind = failures.classify(status, reported)
        message = reported.get("message") or exchange.content.decode(errors="replace")
        if 300 <= status < 400:
            message = "with a redirect. Correct its base_url"
        elif status == 404 and self._spec.base_url:
            message = f"{message} (check the model's name, and that base_url is whole: most end in /v1)"
        elif kind == "output_limit":
            message = f"{message} (lower the model's max_output_tokens)"
        what = f"answered {status}: {message}"
        if kind != "unusable" or status not in (400, 422):
            after = failures.retry_after(exchange.headers, reported)
            if kind == "rate_limited" and after and after > _LONGEST_WAIT:
                kind = "unusable"
            return self.error(kind, what, after=after, billed=kind == "bad_sample")
        settings = failures.settings_of(chat)
        named = failures.named_in(f"{reported.get('param')} {message}", settings)
        what = self._describe(what, exchange)
        if named:
            what += f" (change or remove the setting {', '.join(named)})"
        elif settings:
            what += f" (the call's settings were {', '.join(settings)})"
        refusal = failures.BadRequest(kind, what)
        refusal.names_setting = bool(named)
        return refusal


def _address(name: str, written: str) -> httpx2.URL:
    try:
        url = httpx2.URL(written)
    except httpx2.InvalidURL:
        url = httpx2.URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise Misconfigured(f"model '{name}' needs a base_url such as http://localhost:11434/v1")
    return url
