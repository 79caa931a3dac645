"""This module assembles the API, the console and the probes into one FastAPI application."""

from collections.abc import Callable
from importlib.metadata import version

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from rolemesh.client.asynchronous import AsyncClient
from rolemesh.server import probes
from rolemesh.server.api import (
    access,
    approvals,
    batches,
    dead_letters,
    erasure,
    files,
    following,
    roles,
    runs,
    schedules,
    tenants,
    usage,
    workflows,
)
from rolemesh.server.console import routes as console
from rolemesh.server.console.errors import error_page_or_json
from rolemesh.server.exposed.a2a import routes as a2a
from rolemesh.server.exposed.chat import routes as chat
from rolemesh.server.exposed.mcp import routes as mcp
from rolemesh.server.middleware import SecurityMiddleware
from rolemesh.server.responses import ExactJSONResponse
from rolemesh.server.sign_in import routes as sign_in
from rolemesh.server.sign_in.oidc_settings import OidcSettings
from rolemesh.server.tokens import Tokens
from rolemesh_protocol.errors import RolemeshError
from rolemesh_protocol.mesh.model import Mesh


def create_app(
    client: AsyncClient,
    tokens: Tokens,
    oidc: OidcSettings | None = None,
    *,
    links_since: int = 0,
    read_mesh: Callable[[], Mesh] | None = None,
) -> FastAPI:
    """A sign-in link issued before `links_since` is refused, because an earlier server may have seen it used."""
    app = FastAPI(
        title="Rolemesh",
        version=version("rolemesh"),
        docs_url=None,
        redoc_url=None,
        default_response_class=ExactJSONResponse,
    )
    app.state.client = client
    app.state.read_mesh = read_mesh
    app.state.stopping = False
    app.state.tokens = tokens
    app.state.cookie = tokens.cookie_name(client.mesh)
    app.state.oidc = oidc is not None
    app.state.used_links = set()
    app.state.links_since = links_since
    for kind in (RolemeshError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, error_page_or_json)
    if oidc:
        from rolemesh.server.sign_in.oidc import install  # Authlib is an extra.

        install(app, oidc)
    app.add_middleware(SecurityMiddleware, respond_to_error=error_page_or_json)
    probes.install(app, client)
    # FastAPI tries the routes one by one, so those that start runs come first.
    chat.install(app)
    a2a.install(app)
    mcp.install(app)
    for module in (
        batches,
        runs,
        following,
        approvals,
        dead_letters,
        roles,
        workflows,
        files,
        erasure,
        tenants,
        usage,
        schedules,
        access,
        sign_in,
    ):
        app.include_router(module.router)
    app.include_router(console.router, include_in_schema=False)
    return app
