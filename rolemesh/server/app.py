"""The web application."""

from importlib.metadata import version

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from rolemesh.client.asynchronous import AsyncClient
from rolemesh.server import auth, probes
from rolemesh.server.api import approvals as desk
from rolemesh.server.api import runs
from rolemesh.server.console import routes as console
from rolemesh.server.middleware import SecurityMiddleware
from rolemesh.server.responses import ExactJSONResponse, error_response
from rolemesh.server.tokens import Tokens
from rolemesh_protocol.errors import RolemeshError


def create_app(client: AsyncClient, tokens: Tokens, *, links_since: int = 0) -> FastAPI:
    """A sign-in link from before `links_since` is refused, as an earlier server may have seen it used."""
    app = FastAPI(
        title="Rolemesh",
        version=version("rolemesh"),
        docs_url=None,
        redoc_url=None,
        default_response_class=ExactJSONResponse,
    )
    app.state.client, app.state.tokens = client, tokens
    app.state.cookie, app.state.used_links = tokens.cookie_name(client.mesh), set()
    app.state.links_since, app.state.closing = links_since, False
    for kind in (RolemeshError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, error_response)
    app.add_middleware(SecurityMiddleware)
    probes.install(app, client)
    for router in (auth.router, runs.router, desk.router):
        app.include_router(router)
    app.include_router(console.router, include_in_schema=False)
    return app
