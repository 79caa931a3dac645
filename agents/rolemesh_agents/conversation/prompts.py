"""This module builds a system prompt. What differs from task to task comes last, so that a provider caches the rest."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rolemesh_agents.models import delimit
from rolemesh_protocol.errors import InvalidMesh
from rolemesh_protocol.jsonvalue import as_text
from rolemesh_protocol.mesh.model import Role


def read_prompt(role: Role, folder: Path) -> str:
    if role.prompt_file is None:
        return role.prompt or ""
    try:
        return (folder / role.prompt_file).read_text("utf-8-sig").strip()
    except OSError as error:
        raise InvalidMesh(f"its prompt_file {role.prompt_file} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InvalidMesh(f"its prompt_file {role.prompt_file} is not UTF-8 text. Save it as UTF-8") from None


def fixed_prompt(prompt: str, schema: dict[str, Any] | None, *, has_data: bool) -> str:
    """The part that is the same for every task. `has_data` says that the chat may hold delimited data."""
    parts = [prompt, delimit.RULE if has_data else "", "" if schema is None else schema_text(schema)]
    return "\n\n".join(filter(None, parts))


def schema_text(schema: dict[str, Any]) -> str:
    matching = f" that matches this schema:\n{as_text(schema)}" if schema else "."
    return f"Give your final answer as nothing but JSON{matching}"


def reask_text(problems: list[str]) -> str:
    return "\n- ".join(["Your answer was not accepted:", *problems]) + "\nGive the whole answer again."


def system_prompt(fixed: str, suffix: str, pinned: Sequence[Any]) -> str:
    parts = [fixed, suffix]
    if pinned:
        parts.append("\n- ".join(["These constraints always hold:", *map(as_text, pinned)]))
    return "\n\n".join(filter(None, parts))
