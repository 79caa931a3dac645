"""This module holds the security rules that apply to every request, whatever its route."""

from fastapi import Request, Response
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rolemesh.server import auth
from rolemesh.server.responses import error_response
from rolemesh_protocol.bounds import KIB, MAX_PAYLOAD_BYTES, MIB
from rolemesh_protocol.errors import Code, RolemeshError

_PUBLIC_PATHS = ("/healthz", "/readyz", "/metrics", "/sign-in")
_MAX_BODY_BYTES = MAX_PAYLOAD_BYTES + MIB
_MAX_PUBLIC_BODY_BYTES = 16 * KIB
_HEADERS = {
    "Content-Security-Policy": (
        f"default-src 'none'; script-src 'self'; style-src 'self' '{auth.FORM_STYLE_HASH}'; img-src 'self' data:; "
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
    """Requires a token, limits the size of the body, and adds the security headers for browsers."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        if scope["type"] != "http":
            return None
        is_public = scope["path"] in _PUBLIC_PATHS
        limit = _MAX_PUBLIC_BODY_BYTES if is_public else _MAX_BODY_BYTES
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
        refused = None if is_public else await _refusal(Request(scope))
        return await (refused or self._app)(scope, receive_within_limit, send_with_headers)


async def _refusal(request: Request) -> Response | None:
    """Return the response that refuses this request, or None if its caller is allowed."""
    reads = request.method in ("GET", "HEAD")
    try:
        await (auth.reader if reads or request.scope["path"] == "/sign-out" else auth.writer)(request)
    except RolemeshError as error:
        if error.code == Code.UNAUTHENTICATED and "text/html" in request.headers.get("accept", ""):
            asked = (request.scope["raw_path"] + b"?" + request.scope["query_string"]).decode("latin-1").rstrip("?")
            return auth.sign_in_form(request, asked if reads else "/")
        return await error_response(request, error)
    return None
