"""These checks cover roles and their guards."""

import re
from collections.abc import Iterator
from typing import Any

from rolemesh_protocol.key_paths import KeyPath, Mistake, format_path
from rolemesh_protocol.mesh.checks.common import (
    PartialMesh,
    check_import,
    check_inline_schema,
    check_name,
    check_names,
    check_one_of,
    check_only_with,
)
from rolemesh_protocol.mesh.checks.expressions import check_approval
from rolemesh_protocol.mesh.checks.resources import check_url, check_variable
from rolemesh_protocol.mesh.graph import bypassed_by_questions, find_cycle
from rolemesh_protocol.mesh.model import Guards, Mesh, Role
from rolemesh_protocol.mesh.model.resources import ASK_USER, BUILTIN_TOOLS

_MODEL_KEYS = ("prompt", "prompt_file", "prompt_suffix", "input", "output")
_NOT_FOR_AGENTS = {
    "handler": "To give the agent dependencies or history, keep only the handler, and call ctx.run_agent in it",
    **dict.fromkeys(("prompt", "prompt_file", "prompt_suffix"), "Remove it: the agent has its own instructions"),
    "output": "Remove it: the agent has its own output type",
    "tools": "Remove it: the agent has its own tools, whose settings go under `agent_tools`",
    "delegates": "Run the agent from a handler with ctx.run_agent, and call ctx.delegate in one of its tools",
}
_NOT_FOR_REMOTE_AGENTS = (
    *("handler", "agent", "model", "prompt", "prompt_file", "prompt_suffix", "stream", "tools", "agent_tools"),
    *("delegates", "evidence", "isolation"),
)
# A schema with one of these may get its properties from elsewhere.
_COMPOSING_KEYWORDS = {"$ref", "$dynamicRef", "allOf", "anyOf", "oneOf"}


def check_roles(partial: PartialMesh) -> Iterator[Mistake]:
    mesh = partial.mesh
    for name, role in mesh.roles.items():
        path = ("roles", name)
        yield from _check_kind(mesh, role, path)
        yield from _check_permissions(mesh, role, path)
        yield from _check_questions(mesh, name, path)
        yield from _check_agent_tools(role, path)
        yield from _check_guards(partial, role.guards, (*path, "guards"))
        if role.evidence == "required":
            yield from check_output_field(mesh, name, "evidence", (*path, "evidence"))
        if role.min_confidence is not None:
            yield from check_output_field(mesh, name, "confidence", (*path, "min_confidence"))
    if cycle := find_cycle({name: role.guard_roles for name, role in mesh.roles.items()}):
        through = f": {' -> '.join(cycle)}" if len(cycle) > 2 else ""
        problem = f"role {cycle[0]!r} is its own guard{through}"
        yield Mistake(("roles", cycle[0], "guards"), problem, "Its checks would never end: name another role")


def check_output_field(mesh: Mesh, name: str, field: str, path: KeyPath) -> Iterator[Mistake]:
    """Check that a model role's output has the field that the setting at `path` reads.

    An output that is a Python type is not checked, because its fields are not known here.
    """
    role = mesh.roles.get(name)
    if role is None or role.model is None or role.agent or isinstance(role.output, str):
        return
    needs = f"{format_path(path)} needs `{field}` in the output of role {name!r}"
    if role.output is None:
        fix = f"Give the role an `output` with that field, or remove `{path[-1]}`"
        yield Mistake(path, f"{needs}, which is text", fix)
    elif not _COMPOSING_KEYWORDS.intersection(role.output):
        properties = role.output.get("properties")
        if not isinstance(properties, dict) or field not in properties:
            yield Mistake(path, f"{needs}, whose schema lacks it", f"Add `{field}` under the schema's `properties`")


def _check_kind(mesh: Mesh, role: Role, path: KeyPath) -> Iterator[Mistake]:
    if role.a2a is not None:
        yield from _check_remote_agent(role, path)
        return
    yield from check_only_with(role, "a2a", ("api_key_env", "effect"), path)
    if role.agent is not None:
        yield from _check_agent(mesh, role, path)
    elif mistakes := list(check_one_of(role, ("handler", "model"), path)):
        yield from mistakes
    elif role.model is None:
        yield from check_import(role.handler, (*path, "handler"))
        yield from check_only_with(role, "model", _MODEL_KEYS, path)
    else:
        yield from check_name("model", role.model, mesh.models, (*path, "model"))
        yield from check_one_of(role, ("prompt", "prompt_file"), path)
        yield from _check_type(role.input, (*path, "input"))
        yield from _check_type(role.output, (*path, "output"))


def _check_type(shape: str | dict[str, Any] | None, path: KeyPath) -> Iterator[Mistake]:
    if isinstance(shape, str):
        yield from check_import(shape, path, "Reply")
    else:
        yield from check_inline_schema(shape, path)


def _check_agent(mesh: Mesh, role: Role, path: KeyPath) -> Iterator[Mistake]:
    name = format_path(path)
    yield from check_import(role.agent, (*path, "agent"), "agent")
    yield from _check_type(role.input, (*path, "input"))
    yield from check_name("model", role.model, mesh.models, (*path, "model"))
    if role.model is None and role.handler is None:
        yield Mistake(path, f"{name} has `agent` but no `model`", "Name the entry of `models` that the agent is to use")
    for key, fix in _NOT_FOR_AGENTS.items():
        if getattr(role, key):
            yield Mistake((*path, key), f"{name} has both `agent` and `{key}`", fix)
    if role.evidence == "required":
        fix = "Run the agent from a handler with ctx.run_agent, and return a Result with its evidence"
        yield Mistake((*path, "evidence"), f"{name} has both `agent` and `evidence: required`", fix)
    if role.memory and role.memory.write:
        fix = "Run the agent from a handler with ctx.run_agent, and use ctx.memory in one of its tools"
        yield Mistake((*path, "memory", "write"), f"{name} writes memory, and an agent has no tool `remember`", fix)


def _check_remote_agent(role: Role, path: KeyPath) -> Iterator[Mistake]:
    name = format_path(path)
    yield from check_url(role.a2a, (*path, "a2a"), "https://agents.example.com/travel")
    if re.search(r"^[^/]*//[^/]*@|[?#]", role.a2a or ""):
        fix = "Remove that, and name the variable that holds the key in `api_key_env`"
        yield Mistake((*path, "a2a"), f"{name}.a2a has a password or a query", fix)
    yield from check_variable(role.api_key_env, (*path, "api_key_env"))
    yield from _check_type(role.input, (*path, "input"))
    yield from _check_type(role.output, (*path, "output"))
    for key in _NOT_FOR_REMOTE_AGENTS:
        if getattr(role, key) != Role.model_fields[key].get_default(call_default_factory=True):
            yield Mistake((*path, key), f"{name} has both `a2a` and `{key}`", "Remove it: the agent runs elsewhere")
    if role.memory and role.memory.write:
        fix = "Remove it, and write memory from a later step"
        yield Mistake((*path, "memory", "write"), f"{name} writes memory, and a remote agent cannot `remember`", fix)
    if role.guards.tool_results:
        at = (*path, "guards", "tool_results")
        yield Mistake(at, f"{name} has `a2a`, whose tools it cannot see", "Move these guards to `output`")


def _check_agent_tools(role: Role, path: KeyPath) -> Iterator[Mistake]:
    if role.agent_tools and role.model and not role.agent:
        fix = "Put these settings on the role's entries of `tools`"
        yield Mistake((*path, "agent_tools"), f"{format_path(path)} has `agent_tools`, but runs no agent", fix)
    for name, settings in role.agent_tools.items():
        yield from check_approval(settings.as_tool(role.timeout), (*path, "agent_tools", name))


def _check_permissions(mesh: Mesh, role: Role, path: KeyPath) -> Iterator[Mistake]:
    yield from check_names("tool", role.tools, dict.fromkeys(BUILTIN_TOOLS) | mesh.tools, (*path, "tools"))
    yield from check_names("role", role.delegates, mesh.roles, (*path, "delegates"))
    for index, name in enumerate(role.delegates):
        if name in role.tools:
            problem = f"{format_path(path)} has both a tool and a delegate called {name!r}"
            yield Mistake((*path, "delegates", index), problem, "A model calls both by name: rename one")


def _check_questions(mesh: Mesh, name: str, path: KeyPath) -> Iterator[Mistake]:
    tools = mesh.roles[name].tools
    if ASK_USER in tools and ASK_USER not in mesh.tools and (above := bypassed_by_questions(mesh, name)):
        problem = f"role {name!r} is a delegate of {above!r}, whose output guards would not see its questions"
        yield Mistake((*path, "tools", tools.index(ASK_USER)), problem, f"Give {name!r} those output guards too")


def _check_guards(partial: PartialMesh, guards: Guards, path: KeyPath) -> Iterator[Mistake]:
    for place in Guards.model_fields:
        for index, guard in enumerate(guards.on(place)):
            at = (*path, place, index)
            if partial.knows(*at, "check"):
                yield from check_one_of(guard, ("check", "handler", "role"), at)
                yield from check_only_with(guard, "check", ("action",), at)
            yield from check_import(guard.handler, (*at, "handler"), "screen")
            yield from check_name("role", guard.role, partial.mesh.roles, (*at, "role"))
