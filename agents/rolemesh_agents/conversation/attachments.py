"""This module handles images and PDFs in a model's input. They are Files or data: URLs, so no worker fetches a URL."""

import base64
import mimetypes
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from rolemesh_agents.calls.files import AttemptFiles
from rolemesh_agents.models.chat import Attachment, UserMessage
from rolemesh_protocol.bounds import MAX_ATTACHED_BYTES, MIB
from rolemesh_protocol.errors import CallFailed, Code, InvalidInput
from rolemesh_protocol.files.value import File, files_in
from rolemesh_protocol.jsonvalue import as_text
from rolemesh_protocol.wording import listing

_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")
_DATA_URL = re.compile(rf"data:({'|'.join(_TYPES)});base64,([A-Za-z0-9+/]+={{0,2}})")
_ANY_DATA_URL = re.compile(r"data:\w+/\w+;base64,[A-Za-z0-9+/=]+")


def attachment(path: str | Path) -> str:
    """Read an image or PDF file into a value that can go anywhere in a model role's input."""
    media_type = mimetypes.guess_type(path)[0]
    if media_type not in _TYPES:
        raise InvalidInput(f"{path} is not a PNG, JPEG, GIF, WebP or PDF file")
    return f"data:{media_type};base64,{base64.b64encode(Path(path).read_bytes()).decode()}"


@dataclass(frozen=True)
class ModelInput:
    """A ModelInput is a message to a model whose Files have not been read yet. A replayed call never needs them."""

    text: str
    inline: tuple[Attachment, ...]
    files: tuple[File, ...]

    @classmethod
    def of(cls, value: Any, *, has_tools: bool) -> Self:
        """Each data: URL leaves a numbered placeholder. A File stays in the text, so that the model can pass it on."""
        inline: list[Attachment] = []

        def extract(text: str) -> str:
            if url := _DATA_URL.fullmatch(text):
                inline.append(Attachment(url[1], url[2]))
                return f"[attachment {len(inline)}]"
            return text

        text = as_text(map_strings(value, extract))
        files = _to_attach(files_in(value), has_tools=has_tools)
        notes = [f"Attachment {number} is {file.id}." for number, file in enumerate(files, len(inline) + 1)]
        return cls("\n\n".join([text, *notes]), tuple(inline), files)

    async def load(self, files: AttemptFiles) -> UserMessage:
        loaded = [
            Attachment(file.media_type, base64.b64encode(await files.open(file).read()).decode()) for file in self.files
        ]
        return UserMessage(self.text, (*self.inline, *loaded))


def _to_attach(files: Collection[File], *, has_tools: bool) -> tuple[File, ...]:
    """A model cannot read a file of another type. With no tool to pass it to, it would answer without seeing it."""
    for file in files:
        if file.media_type not in _TYPES and not has_tools:
            message = (
                f"a model cannot read {file.name}, which is {file.media_type:.80}, not PNG, JPEG, GIF, WebP or PDF. "
                "Read it in a handler, give the model a tool that reads it, or pass only its name"
            )
            raise CallFailed(Code.INVALID_INPUT, message)
    attached = tuple(file for file in files if file.media_type in _TYPES)
    if (size := sum(file.size for file in attached)) > MAX_ATTACHED_BYTES:
        message = (
            f"a model takes at most {MAX_ATTACHED_BYTES // MIB} MiB of files in one message, and was given "
            f"{size / MIB:,.1f} MiB: {listing([file.name for file in attached])}. Shrink or split them in a handler, "
            "or pass only a file's id, for a tool to read"
        )
        raise CallFailed(Code.TOO_LARGE, message)
    return attached


def without_attachments(value: Any) -> Any:
    return map_strings(value, lambda text: _ANY_DATA_URL.sub("[attachment]", text))


def map_strings(value: Any, change: Callable[[str], str], *, keys: bool = False) -> Any:
    if isinstance(value, dict):
        return {change(key) if keys else key: map_strings(inner, change, keys=keys) for key, inner in value.items()}
    if isinstance(value, list):
        return [map_strings(inner, change, keys=keys) for inner in value]
    return change(value) if isinstance(value, str) else value
