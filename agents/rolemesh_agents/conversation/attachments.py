"""This module handles images and PDFs in a model's input. They travel as data: URLs, so no worker fetches anything."""

import base64
import mimetypes
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rolemesh_agents.models.chat import Attachment, UserMessage
from rolemesh_agents.models.delimit import as_text
from rolemesh_protocol.errors import InvalidInput

_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")
_DATA_URL = re.compile(rf"data:({'|'.join(_TYPES)});base64,([A-Za-z0-9+/]+={{0,2}})")
_ANY_DATA_URL = re.compile(r"data:\w+/\w+;base64,[A-Za-z0-9+/=]+")


def attachment(path: str | Path) -> str:
    """Read an image or PDF file into a value that can go anywhere in a model role's input."""
    media_type = mimetypes.guess_type(path)[0]
    if media_type not in _TYPES:
        raise InvalidInput(f"{path} is not a PNG, JPEG, GIF, WebP or PDF file")
    return f"data:{media_type};base64,{base64.b64encode(Path(path).read_bytes()).decode()}"


def user_message(value: Any) -> UserMessage:
    """Turn a value into a message. Each data: URL in it becomes an attachment, and leaves a numbered placeholder."""
    found: list[Attachment] = []

    def extract(text: str) -> str:
        if url := _DATA_URL.fullmatch(text):
            found.append(Attachment(url[1], url[2]))
            return f"[attachment {len(found)}]"
        return text

    return UserMessage(as_text(_map_strings(value, extract)), tuple(found))


def without_attachments(value: Any) -> Any:
    return _map_strings(value, lambda text: _ANY_DATA_URL.sub("[attachment]", text))


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _map_strings(inner, change) for key, inner in value.items()}
    if isinstance(value, list):
        return [_map_strings(inner, change) for inner in value]
    return change(value) if isinstance(value, str) else value
