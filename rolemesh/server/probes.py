"""This module serves /healthz, /readyz and /metrics. They need no token, so they reveal no run and no address."""

import asyncio
import time

from fastapi import FastAPI, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CollectorRegistry, Histogram, disable_created_metrics, generate_latest
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rolemesh.client.asynchronous import AsyncClient
from rolemesh_protocol.errors import RolemeshError

_PING_TIMEOUT_SECONDS = 2


def install(app: FastAPI, client: AsyncClient) -> None:
    disable_created_metrics()  # type: ignore[no-untyped-call]
    registry = CollectorRegistry()
    seconds = Histogram(
        "rolemesh_api_request_seconds",
        "Time until the API or the console began its answer.",
        ("mesh", "route", "status"),
        registry=registry,
        buckets=(0.01, 0.05, 0.2, 1, 5, 30),
    )

    def timed(inner: ASGIApp) -> ASGIApp:
        async def serve(scope: Scope, receive: Receive, send: Send) -> None:
            began = time.monotonic()

            async def observe_and_send(message: Message) -> None:
                if message["type"] == "http.response.start":
                    route = getattr(scope.get("route"), "path", "")
                    seconds.labels(client.mesh, route, message["status"]).observe(time.monotonic() - began)
                await send(message)

            await inner(scope, receive, observe_and_send)

        return serve

    app.add_middleware(timed)

    @app.get("/healthz", include_in_schema=False)
    async def healthy() -> Response:
        return PlainTextResponse("ok\n")

    @app.get("/readyz", include_in_schema=False)
    async def ready() -> Response:
        try:
            async with asyncio.timeout(_PING_TIMEOUT_SECONDS):
                await client.inspector.ping()
        except (RolemeshError, TimeoutError):
            return PlainTextResponse("the store cannot be used\n", 503)
        return PlainTextResponse("ok\n")

    @app.get("/metrics", include_in_schema=False)
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)
