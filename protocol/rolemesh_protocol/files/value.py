"""This module defines `File`, the value that refers to a stored file, and checks what users say about a file."""

import mimetypes
import os
import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from rolemesh_protocol.errors import InvalidInput, NotFound
from rolemesh_protocol.key_paths import walk

UNKNOWN_TYPE = "application/octet-stream"

_ID = r"file_[0-9a-f]{32}"
_ID_IN_BYTES = re.compile(_ID.encode())
_MEDIA_TYPE = re.compile(r"[a-z0-9][a-z0-9!#$&^_.+-]{0,126}/[a-z0-9][a-z0-9!#$&^_.+-]{0,126}")
_UNSAFE_IN_NAME = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_MAX_NAME_CHARS = 255


def plain_name(name: str) -> str:
    """Return the name without folders and control characters, so that code which joins it to a path is safe."""
    if not isinstance(name, str):
        raise InvalidInput(f"a file's name must be text, not {name!r:.80}")
    last = _UNSAFE_IN_NAME.sub("_", re.split(r"[/\\]", name)[-1])
    if len(last) > _MAX_NAME_CHARS:
        raise InvalidInput(f"a file's name may have at most {_MAX_NAME_CHARS} characters")
    return last if last.strip(". ") else "file"


def _require_plain(name: str) -> str:
    if len(name) > _MAX_NAME_CHARS or plain_name(name) != name:
        raise ValueError("this is not the name of a stored file")
    return name


# Models see this docstring in schemas, so it counts as stored.
class File(BaseModel):
    """A reference to a stored file. Pass it on unchanged."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    id: str = Field(pattern=f"^{_ID}$")
    name: Annotated[str, AfterValidator(_require_plain)]
    media_type: str
    size: int = Field(ge=0)
    sha256: str


FileOrId = File | Mapping[str, Any] | str
"""A File, its JSON, or its id."""


def new_file_id() -> str:
    return f"file_{os.urandom(16).hex()}"


def file_ids(data: bytes) -> set[str]:
    """Return the ids of the files that this JSON mentions, also inside text such as a model's reply."""
    return {found.decode() for found in _ID_IN_BYTES.findall(data)}


def as_file(value: Any) -> File | None:
    """Return the File that this value is the JSON of, if any."""
    if not (isinstance(value, Mapping) and value.keys() == File.model_fields.keys()):
        return None
    try:
        return File.model_validate(value)
    except ValidationError:
        return None


def files_in(value: Any) -> list[File]:
    """Return each File that is anywhere in a value, once."""
    found = (as_file(inner) for _, inner in walk(value))
    return list(dict.fromkeys(filter(None, found)))


def id_of(file: FileOrId) -> str:
    if isinstance(file, str):
        if not re.fullmatch(_ID, file):
            raise NotFound(f"there is no file {file!r:.80}. A file is found by its id, which begins with file_")
        return file
    if found := (file if isinstance(file, File) else as_file(file)):
        return found.id
    raise InvalidInput(f"{file!r:.120} is neither a File nor a file's id")


def check_unchanged(file: FileOrId, stored: File) -> File:
    """Return the stored File. A given File must describe the same bytes, because callers rely on its size."""
    given = file if isinstance(file, File) else as_file(file)
    if given and (given.size, given.sha256) != (stored.size, stored.sha256):
        raise InvalidInput(f"the size or sha256 that was given for {stored.id} is not the file's. Pass it unchanged")
    return stored


def no_such_file(file_id: str) -> NotFound:
    return NotFound(f"there is no file {file_id!r:.80}. A file is found only under the tenant that it was stored for")


def media_type_for(name: str, given: str | None) -> str:
    """Return the given media type without its parameters, or else the one that the name's ending suggests."""
    if given is None:
        guessed, compression = mimetypes.guess_type(f"/{name}")
        return guessed.lower() if guessed and not compression else UNKNOWN_TYPE
    media_type = str(given).partition(";")[0].strip().lower()
    if not _MEDIA_TYPE.fullmatch(media_type):
        raise InvalidInput(f"{given!r:.80} is not a media type, such as image/png")
    return media_type
