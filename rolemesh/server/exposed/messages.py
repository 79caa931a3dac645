"""This module turns a user's message into a workflow's input, and the workflow's output into a reply."""

from collections.abc import Mapping, Sequence
from typing import Any

from rolemesh_protocol.errors import InvalidInput
from rolemesh_protocol.expressions import Template
from rolemesh_protocol.files.value import File
from rolemesh_protocol.jsonvalue import as_text
from rolemesh_protocol.mesh.model import ChatMapping


def input_of(
    chat: ChatMapping, message: str, files: Sequence[File] = (), history: Sequence[Mapping[str, str]] = ()
) -> Any:
    """Return the run's input. `history` has the `role` and `content` of each earlier message that the caller sent."""
    attached = [file.model_dump() for file in files]
    if chat.input is None:
        return {"message": message, "files": attached} if files else message
    if files:
        check_takes_files(chat)
    return Template(chat.input).render({"message": message, "files": attached, "history": list(history)})


def takes_files(chat: ChatMapping) -> bool:
    return chat.input is None or "files" in Template(chat.input).names


def check_takes_files(chat: ChatMapping) -> None:
    """Refuse attachments that the mapping would drop, because the workflow would answer without seeing them."""
    if not takes_files(chat):
        raise InvalidInput("this workflow takes no attachments, because its `chat.input` does not use `files`")


def reply_of(chat: ChatMapping, output: Any) -> str:
    """Return the reply's text. Null gives no text, and any other value that is not text is written as JSON."""
    reply = Template(chat.reply).render({"output": output})
    return "" if reply is None else as_text(reply)
