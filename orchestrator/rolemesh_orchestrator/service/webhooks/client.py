"""This module sends one HTTP request to one webhook.

Its reports of failures are logged and stored, so they never hold the URL, the secret or the receiver's text.
"""

import asyncio
import base64
import hmac
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

import httpx2

from rolemesh_orchestrator.service.webhooks import chat
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.bounds import KIB
from rolemesh_protocol.errors import InvalidInput, Misconfigured
from rolemesh_protocol.mesh.model import Webhook
from rolemesh_protocol.runs.webhook_events import WebhookEvent

TIMEOUT = 15.0
"""The seconds that a whole request may take, however slowly its response arrives."""

_SHORTEST_KEY = 24
_ANSWER_BYTES = 16 * KIB
_WECOM_WAITS = {-1: 0, 45033: 0, 45009: 60}
"""The seconds to wait after each of WeCom's temporary errors: busy, too many at once, and too many in a minute."""


@dataclass(frozen=True, slots=True)
class DeliveryFailure:
    """A delivery failure says why one request failed, and when to try again."""

    why: str
    refused: bool = False
    """The receiver is reachable, but rejects this request."""
    retry_after: float = 0


class WebhookClient:
    """A webhook client formats, signs and posts the events for one webhook. It checks its settings when created."""

    def __init__(self, name: str, webhook: Webhook, environ: Mapping[str, str]) -> None:
        self.name = name
        self._webhook = webhook
        self._key = _signing_key(name, webhook.secret_env or "", environ) if webhook.format == "json" else b""
        try:
            self.open_http()
        except (OSError, ValueError, ImportError, httpx2.InvalidURL) as error:
            advice = "Check HTTPS_PROXY, ALL_PROXY and SSL_CERT_FILE"
            raise Misconfigured(f"webhook {name} has no HTTP client ({type(error).__name__}). {advice}") from None

    def open_http(self) -> httpx2.AsyncClient:
        return httpx2.AsyncClient(timeout=None, follow_redirects=False)

    async def send(self, http: httpx2.AsyncClient, message_id: str, event: WebhookEvent) -> DeliveryFailure | None:
        body = self._body(event)
        headers = {"content-type": "application/json"}
        if self._key:
            now = str(int(time.time()))
            signature = base64.b64encode(hmac.digest(self._key, f"{message_id}.{now}.".encode() + body, "sha256"))
            headers["webhook-id"] = message_id
            headers["webhook-timestamp"] = now
            headers["webhook-signature"] = f"v1,{signature.decode()}"
        try:
            async with (
                asyncio.timeout(TIMEOUT),
                http.stream("POST", self._webhook.url, content=body, headers=headers) as response,
            ):
                if not response.is_success:
                    status = response.status_code
                    refused = status < 500 and status not in (408, 425, 429)
                    return DeliveryFailure(f"HTTP {status}", refused, _seconds(response.headers.get("retry-after", "")))
                return await _wecom_failure(response) if self._webhook.format == "wecom" else None
        except TimeoutError:
            return DeliveryFailure(f"no answer in {TIMEOUT:g} s")
        except httpx2.HTTPError as error:
            return DeliveryFailure(type(error).__name__)

    def _body(self, event: WebhookEvent) -> bytes:
        if self._webhook.format != "json":
            return jsonvalue.dumps((chat.slack if self._webhook.format == "slack" else chat.wecom)(event))
        when = datetime.fromtimestamp(event.at, UTC).isoformat()
        return jsonvalue.dumps({"type": event.event, "timestamp": when, "data": event.data})


def _signing_key(name: str, variable: str, environ: Mapping[str, str]) -> bytes:
    secret = environ.get(variable, "").strip()
    with suppress(ValueError):
        text = secret.removeprefix("whsec_")
        if len(key := base64.b64decode(text + "=" * (-len(text) % 4), validate=True)) >= _SHORTEST_KEY:
            return key
    problem = f"is not {_SHORTEST_KEY} or more bytes in base64" if secret else "is not set"
    raise Misconfigured(
        f"webhook {name} is signed with {variable}, which {problem}. "
        "Set it to what `echo whsec_$(openssl rand -base64 32)` prints, and give the receiver the same"
    )


def _seconds(retry_after: str) -> float:
    if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", retry_after):
        return float(retry_after)
    try:
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    except (ValueError, OverflowError):
        return 0


async def _wecom_failure(response: httpx2.Response) -> DeliveryFailure | None:
    """Read the error from the body, because WeCom reports its errors with status 200."""
    body = b""
    async for chunk in response.aiter_bytes():
        body += chunk
        if len(body) > _ANSWER_BYTES:
            break
    try:
        code = int(jsonvalue.loads(body)["errcode"])
    except (InvalidInput, ValueError, LookupError, TypeError):
        return DeliveryFailure("an answer that is not WeCom's", refused=True)
    return DeliveryFailure(f"WeCom error {code}", code not in _WECOM_WAITS, _WECOM_WAITS.get(code, 0)) if code else None
