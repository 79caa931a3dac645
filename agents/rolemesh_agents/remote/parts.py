"""This module turns a task's input into the parts of an A2A message, and the parts of a reply into its output."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

from a2a.types import Part

from rolemesh_agents.calls.files import AttemptFiles
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.a2a_parts import data_part, is_json_text, text_part, with_own_files
from rolemesh_protocol.bounds import MAX_ATTACHED_BYTES, MIB
from rolemesh_protocol.errors import CallFailed, Code, InvalidInput
from rolemesh_protocol.files.value import as_file, files_in, media_type_for
from rolemesh_protocol.jsonvalue import as_text
from rolemesh_protocol.key_paths import walk


async def parts_of(value: Any, files: AttemptFiles, *, takes_json: bool) -> list[Part]:
    """Text is a text part, and other JSON is a data part. Each File in the value adds a part with its bytes."""
    attached = files_in(value)
    if sum(file.size for file in attached) > MAX_ATTACHED_BYTES:
        raise CallFailed(Code.TOO_LARGE, f"a remote agent gets at most {MAX_ATTACHED_BYTES // MIB} MiB of files")
    is_text = isinstance(value, str) or not takes_json
    parts = [] if as_file(value) else [text_part(as_text(value)) if is_text else data_part(value)]
    for file in attached:
        parts.append(Part(raw=await files.open(file).read(), filename=file.name, media_type=file.media_type))
    return parts


async def output_of(groups: Iterable[Sequence[Part]], files: AttemptFiles) -> Any:
    """Return the one value in these artifacts or messages, or a list if there are several, or None if there is none.

    A text or a file that the data already holds is no value of its own. Data comes as JSON text: see reply_body.py.
    """
    parts = [part for group in groups for part in _joined(group)]
    values = [await _value(part, files) for part in parts]
    stored = {
        file.sha256: file
        for part, value in zip(parts, values, strict=True)
        if part.HasField("raw") and (file := as_file(value))
    }
    data = {index: with_own_files(values[index], stored) for index, part in enumerate(parts) if is_json_text(part)}
    held = {
        as_text(inner) for each in data.values() for _, inner in walk(each) if isinstance(inner, str) or as_file(inner)
    }
    kept = [
        data.get(index, value)
        for index, value in enumerate(values)
        if index in data or not (as_text(value) in held or (isinstance(value, str) and _parsed(value) in data.values()))
    ]
    return kept if len(kept) > 1 else next(iter(kept), None)


def _joined(parts: Sequence[Part]) -> Iterator[Part]:
    """Join the text parts that follow each other, because an agent that streams sends a part for each piece."""
    for is_text, run in groupby(parts, lambda part: part.HasField("text") and not is_json_text(part)):
        pieces = list(run)
        yield from [Part(text="".join(piece.text for piece in pieces))] if is_text else pieces


def _parsed(text: str) -> Any:
    try:
        return jsonvalue.loads(text)
    except InvalidInput:
        return text


def text_in(parts: Iterable[Part]) -> str:
    return "\n".join(part.text for part in parts if part.text)


async def _value(part: Part, files: AttemptFiles) -> Any:
    if part.HasField("raw"):
        file = await files.put(part.raw, name=part.filename or "file", media_type=_media_type(part))
        return file.model_dump()
    if part.HasField("url"):  # The address is the remote agent's choice, so it is never fetched.
        return {"url": part.url, "name": part.filename or None, "media_type": part.media_type or None}
    return _parsed(part.text) if is_json_text(part) else part.text


def _media_type(part: Part) -> str | None:
    """None lets the file's name decide. The task has already been done, so a type such as `*/*` must not fail it."""
    try:
        return media_type_for(part.filename, part.media_type)
    except InvalidInput:
        return None
