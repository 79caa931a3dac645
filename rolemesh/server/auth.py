"""This module identifies the caller of a request: the holder of a bearer token, or a browser that has signed in."""

import base64
import hashlib
import re
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Depends, Form, Request
from fastapi.responses import HTMLResponse, RedirectResponse, Response
from jinja2 import Template

from rolemesh.server.tokens import LIFETIMES, Caller, Tokens
from rolemesh_protocol.errors import Code, RolemeshError

_PAGE = Path(__file__).with_name("sign-in.html").read_text()
_FORM = Template(_PAGE, autoescape=True)
_STYLE = _PAGE.partition("<style>")[2].partition("</style>")[0]
FORM_STYLE_HASH = f"sha256-{base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()}"
"""The sign-in form has an inline style, because the console's stylesheet is served only after signing in."""

router = APIRouter(include_in_schema=False)


def identify(request: Request) -> Caller | None:
    tokens: Tokens = request.app.state.tokens
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return tokens.holder(token.strip())
    return tokens.redeem("cookie", request.cookies.get(request.app.state.cookie, ""))


def check_origin(request: Request) -> None:
    """Refuse a request from another origin. SameSite cookies are not enough, as other ports are the same site."""
    if site := request.headers.get("sec-fetch-site"):
        same = site == "same-origin"
    else:  # Browsers send that header only over TLS and to localhost.
        same = request.headers.get("origin", "").partition("://")[2] == request.url.netloc
    if not same:
        raise RolemeshError("a browser may change things only from the console's own pages", code=Code.NOT_PERMITTED)


async def reader(request: Request) -> Caller:
    """Require any valid token or cookie."""
    if caller := identify(request):
        return caller
    raise RolemeshError("send the API's token in the header `Authorization: Bearer TOKEN`", code=Code.UNAUTHENTICATED)


async def writer(request: Request) -> Caller:
    """Require a token or cookie that may change things."""
    caller = await reader(request)
    if not caller.can_write:
        raise RolemeshError("this token is read-only", code=Code.NOT_PERMITTED)
    if caller.by_cookie:
        check_origin(request)
    return caller


Reader = Annotated[Caller, Depends(reader)]
Writer = Annotated[Caller, Depends(writer)]


def sign_in_form(request: Request, then: str = "/", problem: str = "") -> Response:
    page = _FORM.render(mesh=request.app.state.client.mesh, then=then, problem=problem)
    return HTMLResponse(page, 401, {"WWW-Authenticate": "Bearer"})


def _start_session(request: Request, caller: Caller, then: str = "/") -> Response:
    """Set the caller's cookie, and redirect to `then` if that is a path on this server."""
    response = RedirectResponse(then if re.fullmatch(r"/(?![/\\])[!-~]*", then) else "/", 303)
    response.set_cookie(
        request.app.state.cookie,
        request.app.state.tokens.issue("cookie", caller),
        max_age=LIFETIMES["cookie"],
        httponly=True,
        samesite="strict",
        secure=request.url.scheme == "https" or request.headers.get("origin", "").startswith("https:"),
    )
    return response


@router.get("/sign-in")
async def follow_link(request: Request, once: str = "") -> Response:
    state = request.app.state
    if once not in state.used_links and (caller := state.tokens.redeem("link", once, since=state.links_since)):
        state.used_links.add(once)
        return _start_session(request, caller)
    if identify(request):
        return RedirectResponse("/", 303)
    stale = "That link has been used or has expired. `rolemesh serve --link` prints another."
    return sign_in_form(request, problem=stale if once else "")


@router.post("/sign-in")
async def sign_in(
    request: Request,
    token: Annotated[str, Form()] = "",
    name: Annotated[str, Form(max_length=80)] = "",
    then: Annotated[str, Form()] = "/",
) -> Response:
    caller = request.app.state.tokens.holder(token.strip(), "".join(filter(str.isprintable, name)).strip())
    if caller is None:
        return sign_in_form(request, then, "That is not this mesh's token.")
    check_origin(request)
    return _start_session(request, caller, then)


@router.post("/sign-out")
async def sign_out(request: Request) -> Response:
    check_origin(request)
    response = RedirectResponse("/sign-in", 303)
    response.delete_cookie(request.app.state.cookie, httponly=True, samesite="strict")
    return response
