"""Render a page, or the page that says what went wrong."""

from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse
from fastapi.routing import APIRoute
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from rolemesh.client.asynchronous import AsyncClient
from rolemesh.server.answers import status_of
from rolemesh.server.auth import identify
from rolemesh.server.console import wording
from rolemesh_protocol.errors import InvalidInput, RolemeshError
from rolemesh_protocol.mesh.duration import format_duration

_TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    finalize=wording.harmless,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.globals["url"] = wording.url
_TEMPLATES.filters |= {
    "duration": lambda seconds: format_duration(max(0, seconds)),
    "exact": wording.exact,
    "glance": wording.glance,
    "instant": wording.instant,
    "money": wording.money,
    "number": "{:,}".format,
    "prose": wording.prose,
    "used": wording.used,
}


def client_of(request: Request) -> AsyncClient:
    client: AsyncClient = request.app.state.client
    return client


def _render(request: Request, template: str, code: int, /, **values: Any) -> Response:
    here = request.url.path + (f"?{request.url.query}" if request.url.query else "")
    common = {"mesh": client_of(request).mesh, "visitor": identify(request), "here": here}
    return HTMLResponse(_TEMPLATES.get_template(f"{template}.html").render(common | values), code)


async def page(request: Request, template: str, /, **values: Any) -> Response:
    return _render(request, template, 200, census=await client_of(request).status(), **values)


class PageRoute(APIRoute):
    """Its errors are pages too."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def answer(request: Request) -> Response:
            problem: RolemeshError
            try:
                return await handle(request)
            except RequestValidationError as error:
                first = error.errors()[0]
                problem = InvalidInput(f"{first['loc'][-1]}: {first['msg']}")
            except RolemeshError as error:
                problem = error
            return _render(request, "problem", status_of(problem), census=None, problem=problem)

        return answer
