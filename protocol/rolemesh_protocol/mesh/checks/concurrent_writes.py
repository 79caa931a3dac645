"""Tasks of one run that can write the same thing at the same time."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from graphlib import TopologicalSorter

from rolemesh_protocol.key_paths import KeyPath, Mistake
from rolemesh_protocol.mesh.graph import dependencies, named_roles, reachable_roles, with_called_roles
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


def overlapping_writers(mesh: Mesh, workflow: Workflow, path: KeyPath) -> Iterator[Mistake]:
    """Two steps that both have a `when` are taken to be alternatives."""
    waits_for = {name: sorted(dependencies(step, name)) for name, step in workflow.steps.items()}
    earlier: dict[str, set[str]] = {}
    branched: set[str] = set()
    writers: defaultdict[_Target, list[str]] = defaultdict(list)
    for name in TopologicalSorter(waits_for).static_order():
        step = workflow.steps[name]
        earlier[name] = set().union(*(earlier[other] for other in waits_for[name]))
        if step.when is not True or (step.run_if == "all_succeeded" and branched.intersection(waits_for[name])):
            branched.add(name)
        for target, at_once in sorted(_writes(mesh, workflow, step).items()):
            rivals = (each for each in writers[target] if each not in earlier[name] and not {each, name} <= branched)
            rival = next(rivals, None)
            if rival or at_once:
                who = f"steps {rival!r} and {name!r}" if rival else f"several tasks of step {name!r}"
                (kind, which), (why, fix) = target, _ADVICE[target[0]]
                verb = "use the write" if kind == "tool" else "write"
                yield Mistake((*path, "steps", name), f"{who} can {verb} {kind} {which!r} at once: {why}", fix)
            writers[target].append(name)
            earlier[name].add(name)


def _writes(mesh: Mesh, workflow: Workflow, step: Step) -> dict[_Target, bool]:
    """What the step may write, and whether several of its own tasks may do so at once."""
    if step.when is False:
        return {}
    roles = with_called_roles(mesh, (role for at, role in named_roles(step) if at[0] != "undo"))
    targets = _targets(mesh, workflow, roles)
    if step.workflow:  # a child run has a board of its own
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


def _locked(mesh: Mesh, user: LimitedSection) -> bool:
    return any(use.name in mesh.limits and mesh.limits[use.name].concurrency == 1 for use in user.limit_uses)
