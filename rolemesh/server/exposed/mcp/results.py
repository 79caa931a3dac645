"""This module describes a run as the result of a tool: in fields for programs, and in text and files for a model."""

import base64
from typing import Any

from mcp import types

from rolemesh.client.asynchronous import AsyncClient
from rolemesh.client.views import RunInfo
from rolemesh.server.exposed.replies import failure_of
from rolemesh_protocol.bounds import MAX_MCP_FILE_BYTES
from rolemesh_protocol.errors import InvalidInput, NotFound, RolemeshError
from rolemesh_protocol.files.value import File, files_in
from rolemesh_protocol.jsonvalue import as_text
from rolemesh_protocol.messages.waits import Approval
from rolemesh_protocol.runs.records import RunStatus

_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
"""Clients pass an image on to their model, and models refuse other types."""


def refusal(error: RolemeshError) -> types.CallToolResult:
    return types.CallToolResult(content=[_text(f"{error.code}: {error}")], is_error=True)


def unfinished(run_id: str, status: RunStatus) -> types.CallToolResult:
    advice = f'Run {run_id} has not ended. Call get-run with run_id "{run_id}" to wait for it. Do not start it again.'
    return _result(run_id, status, advice)


def asking(run_id: str, question: Approval) -> types.CallToolResult:
    asked: dict[str, Any] = {"id": question.id, "text": question.question}
    advice = f'Ask the user, and then call answer-run with run_id "{run_id}" and question_id "{question.id}".'
    if question.output_schema:
        asked["schema"] = question.output_schema
        advice += f" The answer must match this JSON Schema: {as_text(question.output_schema)}"
    text = f"The run has a question for the user:\n\n{question.question}\n\n{advice}"
    return _result(run_id, RunStatus.WAITING, text, question=asked)


def cancelling(run: RunInfo) -> types.CallToolResult:
    """A run counts as cancelled only once its work has stopped and has been undone."""
    text = f"Run {run.id} has ended as {run.status}." if run.status.ended else f"Run {run.id} is being cancelled."
    return _result(run.id, run.status, text)


async def ended(client: AsyncClient, run: RunInfo) -> types.CallToolResult:
    if run.status is not RunStatus.SUCCEEDED:
        failure = await failure_of(client, run)
        result = _result(run.id, run.status, str(failure), error={"code": failure.code, "message": str(failure)})
        result.is_error = True
        return result
    result = _result(run.id, run.status, as_text(run.output), output=run.output)
    room = MAX_MCP_FILE_BYTES
    for file in files_in(run.output):
        if file.size > room:
            result.content.append(_text(f"{file.name} is too large to include. The API has it at /v1/files/{file.id}"))
            continue
        room -= file.size
        try:
            result.content.append(_file_content(file, await client.files.open(file, tenant=run.tenant).read()))
        except (NotFound, InvalidInput) as error:
            result.content.append(_text(f"{file.name} cannot be read: {error}"))
    return result


def _file_content(file: File, data: bytes) -> types.ContentBlock:
    encoded = base64.b64encode(data).decode()
    media_type = _sendable(file.media_type)
    if media_type in _IMAGE_TYPES:
        return types.ImageContent(data=encoded, mime_type=media_type)
    if media_type.startswith("audio/"):
        return types.AudioContent(data=encoded, mime_type=media_type)
    uri = f"rolemesh://files/{file.id}"
    try:
        if b"\0" not in data:
            text = types.TextResourceContents(uri=uri, mime_type=media_type, text=data.decode())
            return types.EmbeddedResource(resource=text)
    except UnicodeDecodeError:
        pass
    return types.EmbeddedResource(resource=types.BlobResourceContents(uri=uri, mime_type=media_type, blob=encoded))


def _result(run_id: str, status: RunStatus, text: str, **fields: Any) -> types.CallToolResult:
    structured = _sendable({"run_id": run_id, "status": status.value, **fields})
    return types.CallToolResult(content=[_text(text)], structured_content=structured)


def _text(text: str) -> types.TextContent:
    return types.TextContent(text=_sendable(text))


def _sendable(value: Any) -> Any:
    """The SDK cannot encode a lone surrogate, so each becomes U+FFFD."""
    if isinstance(value, dict):
        return {_sendable(key): _sendable(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_sendable, value))
    if isinstance(value, str) and not value.isascii():
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return value
