"""This module builds the API's JSON responses, and gives each error its HTTP status."""

import json
from collections.abc import Callable
from dataclasses import fields
from datetime import datetime
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException

from rolemesh.client.remote.problems import problem_of
from rolemesh_protocol.errors import Code, RolemeshError

_STATUSES: dict[str, int] = {
    Code.UNAUTHENTICATED: 401,
    Code.NOT_PERMITTED: 403,
    Code.NOT_FOUND: 404,
    Code.UNKNOWN_WORKFLOW: 404,
    Code.UNKNOWN_ROLE: 404,
    Code.CONFLICT: 409,
    Code.TOO_LARGE: 413,
    Code.OVERLOADED: 429,
    Code.INTERNAL_ERROR: 500,
    Code.UNAVAILABLE: 503,
    Code.MISCONFIGURED: 503,
}


def _json_form(value: Any) -> Any:
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, BaseModel):
        return dict(value)
    return {field.name: getattr(value, field.name) for field in fields(value)}


def encode_json(value: Any, *, ascii_only: bool = False) -> str:
    """Encode a value that may hold models, dataclasses and times. Pydantic's JSON mode fails on a lone surrogate."""
    return json.dumps(value, default=_json_form, ensure_ascii=ascii_only, allow_nan=False, separators=(",", ":"))


class ExactJSONResponse(JSONResponse):
    """A JSON response that keeps users' text and numbers exactly as they are."""

    def render(self, content: Any) -> bytes:
        return encode_json(content).encode(errors="backslashreplace")


class Problem(BaseModel):
    """The body of every error response."""

    code: str
    message: str
    writes: list[str] | None = Field(None, description="With 409: the writes that the request would repeat.")
    accepted: list[str] | None = Field(None, description="The runs of a batch that were stored all the same.")
    type: str | None = Field(None, description="The Python client's error class, unless the code implies it.")


def status_of(error: RolemeshError) -> int:
    return _STATUSES.get(error.code, 422)


ErrorShape = Callable[[int, dict[str, Any], dict[str, str]], Response]
"""A shape builds a protocol's own error response from a status, the fields of a Problem, and headers."""


def shape_errors(app: FastAPI, path: str, shape: ErrorShape) -> None:
    """Give this shape to every error at or below the path, also to those of SecurityMiddleware."""
    app.state.error_shapes = {**_error_shapes(app), path: shape}


def _error_shapes(app: FastAPI) -> dict[str, ErrorShape]:
    return getattr(app.state, "error_shapes", {})


def error_shape_for(request: Request) -> ErrorShape | None:
    shapes = _error_shapes(request.app)
    return next((shapes[path] for path in shapes if f"{request.scope['path']}/".startswith(f"{path}/")), None)


async def error_response(request: Request, error: Exception) -> Response:
    headers: dict[str, str] = {}
    status = 500
    code: str = Code.INTERNAL_ERROR
    message = "the server failed. Its log has the cause"
    if isinstance(error, RolemeshError):
        status = status_of(error)
    elif isinstance(error, RequestValidationError):
        status = 422
        code = Code.INVALID_INPUT
        message = "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()[:5])
        if isinstance(error.body, bytes):  # FastAPI leaves a body of any other media type unparsed.
            message = "the body was not sent as JSON. Add the header `Content-Type: application/json`"
    elif isinstance(error, HTTPException):
        status = error.status_code
        if status == 204:
            return Response(status_code=204)
        code = {404: Code.NOT_FOUND, 413: Code.TOO_LARGE}.get(status, Code.INVALID_INPUT)
        message = error.detail
        headers.update(error.headers or {})
    if status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    if status in (429, 503):
        headers["Retry-After"] = "5"
    problem = problem_of(error) if isinstance(error, RolemeshError) else {"code": code, "message": message}
    if shape := error_shape_for(request):
        return shape(status, problem, headers)
    return ExactJSONResponse(problem, status, headers)
