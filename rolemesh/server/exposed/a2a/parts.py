"""This module turns a message's parts into a JSON value, and a run's output into parts."""

from collections.abc import Sequence
from hashlib import sha256
from typing import Any
from urllib.parse import urlencode

from a2a.types import Part
from a2a.utils.errors import ContentTypeNotSupportedError, InvalidParamsError

from rolemesh.client.asynchronous import AsyncClient
from rolemesh.server.exposed.messages import input_of, takes_files
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.a2a_parts import is_json_text, with_own_files
from rolemesh_protocol.bounds import MIB
from rolemesh_protocol.errors import InvalidInput, NotFound
from rolemesh_protocol.files.value import File, files_in
from rolemesh_protocol.jsonvalue import as_text
from rolemesh_protocol.mesh.model import ChatMapping
from rolemesh_protocol.messages.answers import answer_in

MAX_FILES = 100
"""The most files in one message."""
MAX_INLINE_BYTES = 2 * MIB
"""An output's files are sent as bytes up to this total, and the others as links."""


async def value_of(
    parts: Sequence[Part],
    as_sent: Sequence[Any],
    chat: ChatMapping,
    schema: dict[str, Any] | None,
    client: AsyncClient,
    tenant: str | None,
    thread: str | None,
) -> Any:
    """Store the message's files, and return the input or the answer that it stands for.

    Data is taken from the parts' JSON, `as_sent`, because Protobuf rounds large whole numbers.
    `schema` is that of the input, by which text is told from JSON.
    """
    kinds = [part.WhichOneof("content") for part in parts]
    if "url" in kinds:
        raise ContentTypeNotSupportedError("a URL in a message is never fetched. Send the file's bytes as `raw`")
    if None in kinds:
        raise InvalidParamsError("each part needs one of `text`, `data` and `raw`")
    if kinds.count("raw") > MAX_FILES:
        raise InvalidParamsError(f"a message may have at most {MAX_FILES} files")
    values = [
        jsonvalue.loads(sent["text"]) if is_json_text(part) else sent[kind]
        for part, kind, sent in zip(parts, kinds, as_sent, strict=True)
        if kind != "raw"
    ]
    has_data = "data" in kinds or any(map(is_json_text, parts))
    is_data = has_data and len(values) == 1
    if is_data and "raw" not in kinds:
        return values[0]
    uploads = [part for part in parts if part.HasField("raw")]
    named = {file.sha256 for file in files_in(values[0])} if is_data else set()
    all_are_named = all(sha256(part.raw).hexdigest() in named for part in uploads)
    is_input = is_data and (all_are_named or (isinstance(values[0], dict) and "files" not in values[0]))
    if uploads and not (is_input or takes_files(chat)):
        raise ContentTypeNotSupportedError(
            "this workflow takes no files, because its `chat.input` does not use `files`"
        )
    files = [
        await client.files.put(
            part.raw, name=part.filename or "file", media_type=part.media_type or None, tenant=tenant, thread=thread
        )
        for part in uploads
    ]
    if is_input:
        return _with_files(values[0], files, named)
    text = "\n".join(map(as_text, values))
    if chat.input is None and not files:
        return _read_by_schema(text, schema, has_data=has_data)
    return input_of(chat, text, files)


def _with_files(value: Any, files: list[File], named: set[str]) -> Any:
    """A file takes the place of each File in the value that has its digest. The other files go under `files`."""
    value = with_own_files(value, {file.sha256: file for file in files})
    others = [file.model_dump() for file in files if file.sha256 not in named]
    return value | {"files": others} if others else value


def _read_by_schema(text: str, schema: dict[str, Any] | None, *, has_data: bool) -> Any:
    """Many agents can send only text, so text is read as JSON where only that fits the schema."""
    try:
        return answer_in(text, schema)
    except InvalidInput:
        if has_data:  # Dropping the text would drop what the caller asked for.
            raise InvalidParamsError(
                "this workflow takes one data part, and no further part. To take both, it needs a `chat.input`"
            ) from None
        return text  # The run's own check explains what is wrong.


async def file_parts(output: Any, client: AsyncClient, tenant: str | None, base_url: str) -> list[Part]:
    """Return a part for each stored file in the output."""
    parts = []
    bytes_left = MAX_INLINE_BYTES
    for named in files_in(output):
        try:
            file = await client.files.info(named.id, tenant=tenant)
        except NotFound:
            continue
        part = Part(filename=named.name, media_type=file.media_type)
        if file.size <= bytes_left:
            bytes_left -= file.size
            part.raw = b"".join([chunk async for chunk in await client.files.open(file, tenant=tenant)])
        else:
            part.url = f"{base_url}/v1/files/{file.id}" + (f"?{urlencode({'tenant': tenant})}" if tenant else "")
        parts.append(part)
    return parts
