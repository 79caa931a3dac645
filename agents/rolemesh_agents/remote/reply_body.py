"""This module prepares the body of a remote agent's reply before the SDK reads it."""

import json
from collections.abc import AsyncIterator
from typing import Any

import httpx2

from rolemesh_protocol.a2a_parts import JSON, LARGEST_EXACT_INTEGER
from rolemesh_protocol.bounds import MAX_A2A_REPLY_BYTES, MIB
from rolemesh_protocol.errors import PermanentError

_ABOVE_PARTS = ("result", "task", "status", "message", "artifacts")
"""These keys lead from the top of a reply to its lists of parts, in both bindings."""


async def prepare_body(response: httpx2.Response) -> None:
    if response.headers.get("content-encoding", "identity") != "identity":  # It could unpack to any size.
        raise PermanentError("it sent a compressed reply, although it was asked not to")
    assert isinstance(response.stream, httpx2.AsyncByteStream)
    response.stream = _PreparedBody(response.stream)


class _PreparedBody(httpx2.AsyncByteStream):
    """This body has a bounded size, and each of its data parts has become JSON text.

    Protobuf would round large integers in data, refuse deep data, and block the event loop for seconds over large data.
    """

    def __init__(self, stream: httpx2.AsyncByteStream) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        body = bytearray()
        async for chunk in self._stream:
            body += chunk
            if len(body) > MAX_A2A_REPLY_BYTES:
                raise PermanentError(f"its reply is larger than {MAX_A2A_REPLY_BYTES // MIB} MiB")
        yield _with_data_as_text(bytes(body))

    async def aclose(self) -> None:
        await self._stream.aclose()


def _with_data_as_text(body: bytes) -> bytes:
    if b'"data"' not in body:
        return body
    try:
        reply = json.loads(body, parse_float=_number)
        _replace_data(reply)
        return json.dumps(reply).encode()
    except (ValueError, RecursionError):  # The SDK says what is wrong with it.
        return body


def _number(text: str) -> float:
    """An agent that uses Protobuf writes 3 as 3.0."""
    number = float(text)
    return int(number) if number.is_integer() and abs(number) <= LARGEST_EXACT_INTEGER else number


def _replace_data(node: Any) -> None:
    if isinstance(node, list):
        for each in node:
            _replace_data(each)
    elif isinstance(node, dict):
        node.pop("history", None)  # The role never reads it, and it repeats the input.
        for key in _ABOVE_PARTS:
            _replace_data(node.get(key))
        parts = node.get("parts")
        for part in parts if isinstance(parts, list) else ():
            if not (isinstance(part, dict) and "data" in part):
                continue
            if part["data"] is None and any(part.get(name) is not None for name in ("text", "raw", "url")):
                del part["data"]  # This agent writes its unset fields as null, and the SDK would take that for data.
            else:
                # Protobuf's order of keys varies, and two reads of one status must be equal.
                text = json.dumps(part.pop("data"), ensure_ascii=False, separators=(",", ":"), sort_keys=True)
                part.pop("media_type", None)
                part |= {"text": text.encode(errors="backslashreplace").decode(), "mediaType": JSON}
