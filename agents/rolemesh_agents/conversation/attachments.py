"""Images and PDFs in a model's input. They travel inside the JSON as data: URLs, so no worker fetches anything."""

import base64
import mimetypes
import re
from pathlib import Path
from typing import Any

from rolemesh_agents.models.chat import Attachment, UserMessage
from rolemesh_agents.models.delimit import as_text
from rolemesh_protocol.errors import InvalidInput

_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")
_DATA_URL = re.compile(rf"data:({'|'.join(_TYPES)});base64,([A-Za-z0-9+/]+={{0,2}})")


def attachment(path: str | Path) -> str:
    """An image or PDF file, as a value to put anywhere in a model role's input."""
    media_type = mimetypes.guess_type(path)[0]
    if media_type not in _TYPES:
        raise InvalidInput(f"{path} is not a PNG, JPEG, GIF, WebP or PDF file")
    return f"data:{media_type};base64,{base64.b64encode(Path(path).read_bytes()).decode()}"


def user_message(value: Any) -> UserMessage:
    found: list[Attachment] = []

    def lift(part: Any) -> Any:
        if isinstance(part, dict):
            return {key: lift(inner) for key, inner in part.items()}
        if isinstance(part, list):
            return [lift(inner) for inner in part]
        if isinstance(part, str) and (url := _DATA_URL.fullmatch(part)):
            found.append(Attachment(url[1], url[2]))
            return f"[attachment {len(found)}]"
        return part

    return UserMessage(as_text(lift(value)), tuple(found))
