"""This module holds the security rules that apply to every request, whatever its route."""

import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from fastapi import Request, Response
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rolemesh.server import auth
from rolemesh.server.api.files import UPLOAD_PATH
from rolemesh.server.callers import Caller
from rolemesh.server.permissions import authorize, is_public_path
from rolemesh.server.sign_in.session import FORM_STYLE_HASH, sign_in_form
from rolemesh_protocol.bounds import KIB, MAX_FILE_BYTES, MAX_PAYLOAD_BYTES, MIB
from rolemesh_protocol.errors import Code, RolemeshError, Unavailable

_RECHECK_SECONDS = 0.25
_MAX_BODY_BYTES = MAX_PAYLOAD_BYTES + MIB
_MAX_PUBLIC_BODY_BYTES = 16 * KIB
_HEADERS = {
    "Content-Security-Policy": (
        f"default-src 'none'; script-src 'self'; style-src 'self' '{FORM_STYLE_HASH}'; img-src 'self' data:; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    "Referrer-Policy": "same-origin",  # With no-referrer, a form's Origin would be null.
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class SecurityMiddleware:
    """Checks who may use the route, limits the size of the body, and adds the security headers for browsers."""

    def __init__(self, app: ASGIApp, respond_to_error: Callable[[Request, Exception], Awaitable[Response]]) -> None:
        self._app = app
        self._respond_to_error = respond_to_error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        if scope["type"] != "http":
            return None
        is_public = is_public_path(scope["path"])
        limit = _MAX_PUBLIC_BODY_BYTES if is_public else _MAX_BODY_BYTES
        if scope["path"] == UPLOAD_PATH:  # The route streams its body, and refuses a file past the limit by itself.
            limit = 2 * MAX_FILE_BYTES
        received = 0

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > limit:
                raise HTTPException(413, f"a request's body may be at most {limit:,} bytes")
            return message

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        if scope["path"].startswith("/v1/"):
            # An id may hold an encoded slash, so routing uses the raw path. `Segment` in api/common.py decodes it.
            scope["path"] = scope["raw_path"].decode("latin-1")
        request = Request(scope)
        try:
            caller = None if is_public else await _admit(request)
        except RolemeshError as error:
            return await (await self._refusal(request, error))(scope, receive, send_with_headers)
        if caller and caller.proof == "key":
            return await self._until_revoked(request, caller, receive_within_limit, send_with_headers)
        return await self._app(scope, receive_within_limit, send_with_headers)

    async def _until_revoked(self, request: Request, caller: Caller, receive: Receive, send: Send) -> None:
        """Serve the request, and check its key again before sending more, since an event stream can last for days.

        If the key is gone, the response ends. The route then sees a disconnection, and stops.
        """
        checked_at = time.monotonic()
        revoked = False

        async def send_while_valid(message: Message) -> None:
            nonlocal checked_at, revoked
            if revoked:
                return
            if time.monotonic() - checked_at > _RECHECK_SECONDS:
                with suppress(Unavailable):  # The response then fails by itself, or needs the store no more.
                    revoked = await auth.is_revoked(request, caller)
                checked_at = time.monotonic()
            if not revoked:
                await send(message)
            elif message["type"] == "http.response.start":
                await (await self._refusal(request, auth.unauthenticated()))(request.scope, receive, send)
            else:
                await send({"type": "http.response.body"})

        await self._app(request.scope, receive, send_while_valid)

    async def _refusal(self, request: Request, error: RolemeshError) -> Response:
        if error.code == Code.UNAUTHENTICATED and "text/html" in request.headers.get("accept", ""):
            asked = (request.scope["raw_path"] + b"?" + request.scope["query_string"]).decode("latin-1").rstrip("?")
            return sign_in_form(request, asked if _only_reads(request) else "/")
        return await self._respond_to_error(request, error)


def _only_reads(request: Request) -> bool:
    return request.method in ("GET", "HEAD")


async def _admit(request: Request) -> Caller:
    """Identify the caller and note them on the request. Raise an error if they may not use its route."""
    if not (caller := await auth.identify(request)):
        raise auth.unauthenticated()
    request.state.caller = caller
    authorize(caller, request.method, request.scope["path"])
    if caller.by_cookie and not _only_reads(request):
        auth.check_origin(request)
    return caller
