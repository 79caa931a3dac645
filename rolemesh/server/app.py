"""The web application."""

from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from rolemesh.client.asynchronous import AsyncClient
from rolemesh.server import auth
from rolemesh.server.answers import Json, refusal
from rolemesh.server.gate import Gate
from rolemesh.server.tokens import Tokens
from rolemesh_protocol.errors import RolemeshError


def create_app(client: AsyncClient, tokens: Tokens) -> FastAPI:
    app = FastAPI(
        title="Rolemesh", version=version("rolemesh"), docs_url=None, redoc_url=None, default_response_class=Json
    )
    app.state.client, app.state.tokens = client, tokens
    app.state.cookie, app.state.used_links = tokens.cookie_name(client.mesh), set()
    for kind in (RolemeshError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, refusal)
    app.add_middleware(Gate)
    app.include_router(auth.router)
    if (Path(__file__).parent / "console/routes.py").exists():
        app.include_router(import_module("rolemesh.server.console.routes").router, include_in_schema=False)
    return app
