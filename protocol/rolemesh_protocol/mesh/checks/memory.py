"""These checks cover memory and embeddings, and refuse a cache that could carry one run's knowledge into another."""

from collections.abc import Iterator

from rolemesh_protocol.key_paths import KeyPath, Mistake, format_path
from rolemesh_protocol.mesh.checks.blackboard import keys_seen_by
from rolemesh_protocol.mesh.checks.common import PartialMesh, cache_settings, check_name, check_names, check_only_with
from rolemesh_protocol.mesh.checks.expressions import ExpressionScope, check_template
from rolemesh_protocol.mesh.graph import with_called_roles
from rolemesh_protocol.mesh.model import Guards, Mesh, Namespace, Role, Step, Workflow
from rolemesh_protocol.mesh.model.memory import REMEMBER

_EMBEDDING_PROVIDERS = ("openai-compatible", "openai", "onnx")


def check_memory(partial: PartialMesh) -> Iterator[Mistake]:
    mesh = partial.mesh
    for name, namespace in mesh.memories.items():
        yield from _check_namespace(mesh, namespace, ("memories", name))
    for name, model in mesh.models.items():
        for index, fallback in enumerate(model.fallback):
            yield from _check_chat_model(mesh, fallback, ("models", name, "fallback", index))
        for key in ("base_url", "api_key_env", "limits", "fallback") if model.provider == "onnx" else ():
            if getattr(model, key):
                fix = "Remove it: an onnx model runs inside the worker"
                yield Mistake(("models", name, key), f"models.{name} is an onnx model with `{key}`", fix)
    for name, role in mesh.roles.items():
        yield from _check_chat_model(mesh, role.model, ("roles", name, "model"))
        yield from _check_role(mesh, role, ("roles", name, "memory"))
        yield from _check_relevance(partial, role.guards, ("roles", name, "guards"))
    for name, workflow in mesh.workflows.items():
        for step_name, step in workflow.steps.items():
            yield from _check_cache(mesh, workflow, step, ("workflows", name, "steps", step_name))


def _check_namespace(mesh: Mesh, namespace: Namespace, path: KeyPath) -> Iterator[Mistake]:
    at = (*path, "scope")
    if "{{" in namespace.scope:
        yield from check_template(namespace.scope, at, ExpressionScope(("metadata", "thread", "tenant")))
    elif namespace.scope not in ("thread", "shared"):
        fix = 'Write thread, shared, or an expression like "{{ metadata.customer }}"'
        yield Mistake(at, f"{format_path(at)} is plain text, so all runs would share their memories", fix)
    yield from _check_embedding_model(mesh, namespace.embeddings, (*path, "embeddings"))
    yield from check_only_with(namespace, "embeddings", ("min_similarity",), path)


def _check_embedding_model(mesh: Mesh, name: str | None, path: KeyPath) -> Iterator[Mistake]:
    yield from check_name("model", name, mesh.models, path)
    if name in mesh.models and (provider := mesh.models[name].provider) not in _EMBEDDING_PROVIDERS:
        fix = f"Name a model whose provider is {' or '.join(_EMBEDDING_PROVIDERS)}"
        yield Mistake(path, f"{format_path(path)} needs embeddings, and provider {provider} gives none", fix)


def _check_chat_model(mesh: Mesh, name: str | None, path: KeyPath) -> Iterator[Mistake]:
    if name in mesh.models and mesh.models[name].provider == "onnx":
        yield Mistake(path, f"{format_path(path)} names {name!r}, which gives only embeddings", "Name a chat model")


def _check_role(mesh: Mesh, role: Role, path: KeyPath) -> Iterator[Mistake]:
    if (memory := role.memory) is None:
        return
    if not (memory.turns or memory.read or memory.write):
        yield Mistake(path, f"{format_path(path)} asks for nothing", "Give it `turns`, `read` or `write`")
    yield from check_only_with(memory, "turns", ("summary_model", "summary_tokens"), path)
    yield from check_only_with(memory, "read", ("recall_tokens",), path)
    yield from check_name("model", memory.summary_model, mesh.models, (*path, "summary_model"))
    yield from _check_chat_model(mesh, memory.summary_model, (*path, "summary_model"))
    yield from check_names("namespace", memory.read, mesh.memories, (*path, "read"))
    yield from check_names("namespace", memory.write, mesh.memories, (*path, "write"))
    if memory.write and REMEMBER in (*role.tools, *role.delegates):
        problem = f"{format_path(path[:-1])} has a tool or delegate called {REMEMBER!r}, and `write` gives it one too"
        yield Mistake((*path, "write"), problem, "Rename yours")


def _check_relevance(partial: PartialMesh, guards: Guards, path: KeyPath) -> Iterator[Mistake]:
    for place in Guards.model_fields:
        for index, guard in enumerate(guards.on(place)):
            at = (*path, place, index)
            if guard.check == "relevance" and place != "output":
                yield Mistake(at, f"{format_path(at)} compares an output with its task", "Move it under `output`")
            elif guard.check == "relevance" and guard.embeddings is None:
                fix = "Name the entry of `models` that gives them"
                yield Mistake(at, f"{format_path(at)} has no `embeddings`", fix)
            elif guard.check == "relevance":
                yield from _check_embedding_model(partial.mesh, guard.embeddings, (*at, "embeddings"))
            elif partial.knows(*at, "check") and (guard.embeddings or guard.has("min_similarity")):
                key = "embeddings" if guard.embeddings else "min_similarity"
                yield Mistake(at, f"{format_path(at)} has `{key}`", "Remove it: it goes only with `check: relevance`")


def _check_cache(mesh: Mesh, workflow: Workflow, step: Step, path: KeyPath) -> Iterator[Mistake]:
    uses = cache_settings(step)
    if not uses:
        return
    if remembering := sorted(name for name in with_called_roles(mesh, step.roles) if mesh.roles[name].memory):
        for key, what in uses.items():
            problem = f"{format_path(path)} has {what}, but role {remembering[0]!r} has `memory`"
            yield Mistake((*path, key), problem, f"A cached result could be another thread's answer: remove {what}")
    elif "on_error" in uses:
        for name in step.roles:
            if name in mesh.roles and keys_seen_by(mesh, workflow, name):
                problem = f"{format_path(path)} has `on_error: cached`, but role {name!r} uses the board"
                fix = "A cached result knows nothing of this run's board: choose another `on_error`"
                yield Mistake((*path, "on_error"), problem, fix)
