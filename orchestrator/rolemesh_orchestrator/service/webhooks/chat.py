"""An announcement as a chat message. No text of a user or a model can mention, link, or pose as a line of ours."""

import re
import shlex
from collections.abc import Callable
from typing import Any

from rolemesh_protocol import jsonvalue
from rolemesh_protocol.runs.webhook_events import WebhookEvent

_SLACK_BYTES = 4000
_WECOM_BYTES = 2048
_FACT_BYTES = 120
_COMMAND_BYTES = 300
_STORY_BYTES = 700

_LOOK_ALIKES = str.maketrans("<>@", "＜＞＠")
_HOST_DOT = re.compile(r"(?<=\w)\.(?=[^\W\d_]{2})|(?<=\d)\.(?=\d+\.\d+\.\d)")
"""Chat clients make a link of a bare host name."""


def slack(announcement: WebhookEvent) -> dict[str, Any]:
    text = _message(announcement, _SLACK_BYTES, lambda text: _defused(text).replace("&", "&amp;"))
    return {"text": text, "mrkdwn": False, "parse": "none", "unfurl_links": False, "unfurl_media": False}


def wecom(announcement: WebhookEvent) -> dict[str, Any]:
    return {"msgtype": "text", "text": {"content": _message(announcement, _WECOM_BYTES, _defused)}}


def _defused(text: str) -> str:
    visible = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    return _HOST_DOT.sub("[.]", visible.translate(_LOOK_ALIKES).replace("://", "[:]//"))


def _message(announcement: WebhookEvent, most: int, escape: Callable[[str], str]) -> str:
    def line(label: str, text: str, room: int) -> str:
        data = escape(" ".join(text.split())).encode()
        return f"{label}: {data[:room].decode(errors='ignore')}{'...' if len(data) > room else ''}"

    data = announcement.data
    match announcement.event:
        case "approval":
            title, noun, label, story = "A request waits for a person", "approvals", "Question", data["question"]
        case "dead_letter":
            title, noun, label, story = "A dead letter was filed", "dead-letters", "Error", _error(data)
        case "run_ended":
            title, noun, label, story = f"A run ended: {data['status']}", "runs", "Error", _error(data["error"])
    facts = [name for name in ("workflow", "thread", "step", "role", "tool") if data.get(name)]
    lines = [title, *(line(name.title(), data[name], _FACT_BYTES) for name in facts)]
    if story:
        lines.append(line(label, story, _STORY_BYTES))
    word = f"{'-- ' if data['id'].startswith('-') else ''}{shlex.quote(data['id'])}"
    lines.append(line("See", f"rolemesh {noun} show {word}", _COMMAND_BYTES))
    if announcement.event == "approval" and not data.get("withheld"):
        # Whole or not at all, so that nobody decides on a part of them.
        arguments = "Arguments: " + escape(jsonvalue.dumps(data.get("arguments")).decode())
        fits = "arguments" in data and len("\n".join([*lines, arguments]).encode()) <= most
        lines.insert(-1, arguments if fits else "Arguments: too long to show here")
    return "\n".join(lines)


def _error(error: dict[str, Any] | None) -> str:
    return f"{error['code']}: {error['message']}" if error else ""
