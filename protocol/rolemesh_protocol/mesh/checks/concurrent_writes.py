"""This check warns when several tasks of one run can write to the same blackboard key or tool at the same time."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from rolemesh_protocol.key_paths import KeyPath, Mistake
from rolemesh_protocol.mesh.graph import forward_roles, reachable_roles, steps_in_order, with_called_roles
from rolemesh_protocol.mesh.model import LimitedSection, Mesh, Step, Workflow

_ADVICE = {
    "board key": (
        "the later write is refused as stale",
        "Order them, give the owner a limit with `concurrency: 1`, or return the parts and `merge` them",
    ),
    "tool": (
        "their writes can interleave or undo each other",
        "Order them, or give the tool a limit with `concurrency: 1`, with a `key` for what it writes to",
    ),
}
_Target = tuple[str, str]
"""A target is something that tasks write to: its kind, which is a key of _ADVICE, and its name."""


def overlapping_writers(mesh: Mesh, workflow: Workflow, path: KeyPath) -> Iterator[Mistake]:
    """Warn of each overlap. Two steps that both depend on a `when` are assumed to be alternatives."""
    earlier: dict[str, set[str]] = {}
    conditional: set[str] = set()
    writers: defaultdict[_Target, list[str]] = defaultdict(list)
    for name, waits_for in steps_in_order(workflow):
        step = workflow.steps[name]
        earlier[name] = set().union(*(earlier[other] for other in waits_for))
        if step.when is not True or (step.run_if == "all_succeeded" and conditional.intersection(waits_for)):
            conditional.add(name)
        for target, at_once in sorted(_writes(mesh, workflow, step).items()):
            unordered = (each for each in writers[target] if each not in earlier[name])
            other_step = next((each for each in unordered if not {each, name} <= conditional), None)
            if other_step or at_once:
                who = f"steps {other_step!r} and {name!r}" if other_step else f"several tasks of step {name!r}"
                kind, which = target
                why, fix = _ADVICE[kind]
                verb = "use the write" if kind == "tool" else "write"
                yield Mistake((*path, "steps", name), f"{who} can {verb} {kind} {which!r} at once: {why}", fix)
            writers[target].append(name)
            earlier[name].add(name)


def _writes(mesh: Mesh, workflow: Workflow, step: Step) -> dict[_Target, bool]:
    """Return the targets that the step may write to. True marks one that several of its tasks may write to at once."""
    if step.when is False:
        return {}
    roles = with_called_roles(mesh, forward_roles(step))
    targets = _targets(mesh, workflow, roles)
    if step.workflow:  # A child run has its own blackboard, so only its tools count.
        targets |= _tools(mesh, reachable_roles(mesh, step.workflow))
    team = step.vote or step.debate
    shared = Counter(
        target
        for role in (team.roles if team else ())
        for target in _targets(mesh, workflow, with_called_roles(mesh, [role]))
    )
    single = step.for_each is None or (isinstance(step.for_each, list) and len(step.for_each) <= (step.batch_size or 1))
    return {target: shared[target] > 1 or not (single or step.max_parallel == 1) for target in targets}


def _targets(mesh: Mesh, workflow: Workflow, roles: set[str]) -> set[_Target]:
    unlocked = {role for role in roles if not _locked(mesh, mesh.roles[role])}
    return _tools(mesh, roles) | {("board key", key) for key, spec in workflow.board.items() if spec.owner in unlocked}


def _tools(mesh: Mesh, roles: set[str]) -> set[_Target]:
    held = (tool for role in roles if not _locked(mesh, mesh.roles[role]) for tool in mesh.roles[role].tools)
    return {
        ("tool", tool)
        for tool in held
        if tool in mesh.tools and mesh.tools[tool].effect == "write" and not _locked(mesh, mesh.tools[tool])
    }


def _locked(mesh: Mesh, section: LimitedSection) -> bool:
    """Tell whether the role or tool names a limit that lets only one task in at a time."""
    return any(use.name in mesh.limits and mesh.limits[use.name].concurrency == 1 for use in section.limit_uses)
