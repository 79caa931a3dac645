"""These checks cover models, tools, MCP servers and webhooks. No message quotes an address or a possible key."""

import re
from collections.abc import Iterator
from urllib.parse import urlsplit

from rolemesh_protocol.key_paths import KeyPath, Mistake, format_path
from rolemesh_protocol.mesh.checks.common import (
    PartialMesh,
    check_import,
    check_name,
    check_names,
    check_one_of,
    check_only_with,
)
from rolemesh_protocol.mesh.checks.expressions import check_approval
from rolemesh_protocol.mesh.model import McpServer, Model, Tool, Webhook
from rolemesh_protocol.mesh.secret_values import looks_like_key, not_a_variable

_LOCAL_MODEL = "http://localhost:11434/v1"


def check_resources(partial: PartialMesh) -> Iterator[Mistake]:
    for name, model in partial.mesh.models.items():
        yield from _check_model(partial, model, ("models", name))
    for name, tool in partial.mesh.tools.items():
        yield from _check_tool(partial, tool, ("tools", name))
    for name, server in partial.mesh.mcp_servers.items():
        yield from _check_server(server, ("mcp_servers", name))
    for name, webhook in partial.mesh.webhooks.items():
        yield from _check_webhook(partial, webhook, ("webhooks", name))


def _check_model(partial: PartialMesh, model: Model, path: KeyPath) -> Iterator[Mistake]:
    if model.base_url is None and model.provider == "openai-compatible" and partial.knows(*path, "provider"):
        fix = f"Add one, like {_LOCAL_MODEL}, or name a hosted `provider`"
        yield Mistake((*path, "base_url"), f"{format_path(path)} is openai-compatible but has no base_url", fix)
    yield from check_url(model.base_url, (*path, "base_url"), _LOCAL_MODEL)
    yield from check_variable(model.api_key_env, (*path, "api_key_env"))
    yield from check_names("model", model.fallback, partial.mesh.models, (*path, "fallback"))
    if path[-1] in model.fallback:
        at = (*path, "fallback", model.fallback.index(path[-1]))
        yield Mistake(at, f"{format_path(path)} falls back to itself", "Name another model, or remove it")
    if model.context_window and model.max_output_tokens >= model.context_window:
        at = (*path, "max_output_tokens")
        problem = (
            f"{format_path(at)} is {model.max_output_tokens:,}, which leaves none of context_window for the prompt"
        )
        yield Mistake(at, problem, "Set max_output_tokens well below context_window")


def _check_tool(partial: PartialMesh, tool: Tool, path: KeyPath) -> Iterator[Mistake]:
    yield from check_one_of(tool, ("handler", "mcp"), path)
    yield from check_import(tool.handler, (*path, "handler"), "refund")
    yield from check_name("MCP server", tool.mcp, partial.mesh.mcp_servers, (*path, "mcp"))
    yield from check_only_with(tool, "mcp", ("name",), path)
    yield from check_approval(tool, path)


def _check_server(server: McpServer, path: KeyPath) -> Iterator[Mistake]:
    yield from check_one_of(server, ("command", "url"), path)
    yield from check_only_with(server, "command", ("env",), path)
    yield from check_only_with(server, "url", ("api_key_env",), path)
    yield from check_url(server.url, (*path, "url"), "http://localhost:8000/mcp")
    yield from check_variable(server.api_key_env, (*path, "api_key_env"))


def _check_webhook(partial: PartialMesh, webhook: Webhook, path: KeyPath) -> Iterator[Mistake]:
    yield from check_url(webhook.url, (*path, "url"), "https://example.com/hook")
    yield from check_variable(webhook.secret_env, (*path, "secret_env"))
    if webhook.format == "json" and webhook.secret_env is None and partial.knows(*path, "format"):
        fix = "Name the variable that holds its signing secret, or set `format` to slack or wecom"
        yield Mistake((*path, "secret_env"), f"{format_path(path)} is a json webhook with no secret_env", fix)


def check_url(url: str | None, path: KeyPath, example: str) -> Iterator[Mistake]:
    if url is not None and not _is_http(url):
        yield Mistake(path, f"{format_path(path)} is not an http or https address", f"Write it like {example}")


def _is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        reachable = bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return reachable and parts.scheme in ("http", "https") and not re.search(r"[\s\x00-\x1f]", url)


def check_variable(name: str | None, path: KeyPath) -> Iterator[Mistake]:
    if name and looks_like_key(name):
        yield not_a_variable(path)
