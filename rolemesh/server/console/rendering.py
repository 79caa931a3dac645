"""This module renders the console's pages from their templates."""

from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote, unquote

from fastapi import Form, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, RedirectResponse
from fastapi.routing import APIRoute
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from rolemesh.server.auth import caller_of, client_of
from rolemesh.server.console import formatting
from rolemesh.server.console.confirmation import SHOWN, Unconfirmed
from rolemesh.server.responses import status_of
from rolemesh_protocol.duration import format_duration
from rolemesh_protocol.errors import InvalidInput, RolemeshError
from rolemesh_protocol.runs.records import RunStatus
from rolemesh_protocol.wording import count

Page = Annotated[int, Query(ge=1, le=10**6)]
Text = Annotated[str, Form()]

_ACTED = "rolemesh-acted"
"""This short-lived cookie tells the page after a redirect that a form led to it, and holds the notice."""
_MAX_NOTICE = 300
"""Even if every character takes 12 bytes, this many fit in a cookie."""
_REFRESH = "Rolemesh-Refresh"
"""live.js sends this header."""

_TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    finalize=formatting.escape_controls,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.globals["url"] = formatting.url
_TEMPLATES.globals["statuses"] = list(RunStatus)
_TEMPLATES.filters |= {
    "duration": lambda seconds: format_duration(max(0, seconds)),
    "exact_json": formatting.exact_json,
    "preview": formatting.preview,
    "as_datetime": formatting.as_datetime,
    "counted": count,
    "money": formatting.money,
    "number": "{:,}".format,
    "text_or_json": formatting.text_or_json,
    "format_usage": formatting.format_usage,
}


def offer_to_templates(**functions: Callable[..., Any]) -> None:
    """Let every template and macro call these functions."""
    _TEMPLATES.globals.update(functions)


def _render(request: Request, template: str, code: int, /, **values: Any) -> Response:
    # A page that updates itself in another tab must not use up the notice.
    acted = None if _REFRESH in request.headers else request.cookies.get(_ACTED)
    common = {
        "mesh": request.app.state.client.mesh,
        "visitor": getattr(request.state, "caller", None),  # An error may come before the caller is known.
        "here": request.url.path + (f"?{request.url.query}" if request.url.query else ""),
        "is_live": request.method == "GET" and code == 200,
        "just_acted": request.method == "POST" or acted is not None,
        "notice": unquote(acted or "").strip(),
    }
    response = HTMLResponse(_TEMPLATES.get_template(f"{template}.html").render(common | values), code)
    if acted is not None:
        response.delete_cookie(_ACTED, httponly=True, samesite="strict")
    return response


async def render_page(request: Request, template: str, /, **values: Any) -> Response:
    """A tenant is not shown the mesh's totals."""
    mesh_status = await client_of(request).status() if caller_of(request).tenant is None else None
    return _render(request, template, 200, mesh_status=mesh_status, **values)


def refused(request: Request, template: str, problem: RolemeshError, /, **values: Any) -> Response:
    """Render a page that shows why a request was refused."""
    return _render(request, template, status_of(problem), mesh_status=None, problem=problem, **values)


def render_problem(request: Request, problem: RolemeshError, status: int) -> Response:
    """Render a page that shows nothing but an error."""
    return _render(request, "problem", status, mesh_status=None, problem=problem)


def redirect(page: str, /, *, notice: str = "", **query: object) -> Response:
    """Redirect from a form to the page that shows its effect. That page shows the notice once."""
    response = RedirectResponse(formatting.url(page, **query), 303)
    text = quote(formatting.preview(notice, _MAX_NOTICE) if notice else " ", safe="", errors="replace")
    response.set_cookie(_ACTED, text, max_age=30, httponly=True, samesite="strict")
    return response


class PageRoute(APIRoute):
    """A route that shows its errors as pages, and asks on a page whether to repeat writes."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def answer(request: Request) -> Response:
            problem: RolemeshError
            try:
                return await handle(request)
            except Unconfirmed as unconfirmed:
                fields = {**await request.form(), SHOWN: unconfirmed.digests}
                return _render(request, "confirm", 409, mesh_status=None, unconfirmed=unconfirmed, fields=fields)
            except RequestValidationError as error:
                first = error.errors()[0]
                problem = InvalidInput(f"{first['loc'][-1]}: {first['msg']}")
            except RolemeshError as error:
                problem = error
            return render_problem(request, problem, status_of(problem))

        return answer
