"""A run as a tree of bounded size, with its child runs in their places. The console and `runs show` draw it."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from rolemesh.client.asynchronous import AsyncRun
from rolemesh.client.inspection.steps import describe_step, shown_status
from rolemesh.client.views import StepInfo
from rolemesh_protocol.errors import NotFound
from rolemesh_protocol.runs.states import ChildRunState, ForEachState, NodeState, OnErrorState, Status, decode_state

PAGE = 50
"""Branches on one page of a tree that starts below the top."""

_MOST_BRANCHES = 150
_MOST_NODES = 15_000
"""Once the tree has that many branches, or that many nodes were read for it, the rest stays folded."""

_URGENCY = {"failed": 0, "handled": 1, "waiting": 2, "retrying": 3, "running": 4, "succeeded": 6, "skipped": 7}


class NodeRef(NamedTuple):
    run: str
    path: str


@dataclass
class Branch:
    place: NodeRef
    name: str
    status: str
    """`handled` if `on_error` dealt with its failure."""
    step: StepInfo
    state: NodeState
    """Both are those of its first try, for as long as `on_error` has had nothing to do."""
    counts: dict[str, int]
    """All that is directly inside it, by status."""
    children: list["Branch"] = field(default_factory=list)
    hidden: int = 0
    """How many children are left out."""

    @property
    def inside(self) -> NodeRef:
        return NodeRef(self.step.child, "") if self.step.child else NodeRef(self.place.run, self.step.path)

    @property
    def notes(self) -> list[str]:
        step = self.step
        counts = self.counts if step.kind == "map" else {}
        flags = {
            ", ".join(f"{number:,} {status}" for status, number in counts.items()): counts,
            "cached": step.cached,
            "built on a corrected board key": step.outdated,
            "kept from the original": step.kind == "kept",
            "undone": step.undone,
        }
        return [note for note, holds in flags.items() if holds]

    def walk(self, above: tuple["Branch", ...] = ()) -> Iterator[tuple["Branch", ...]]:
        """The way from here to each branch, itself first."""
        yield (way := (*above, self))
        for child in self.children:
            yield from child.walk(way)

    def cause(self) -> "Branch | None":
        """The innermost branch that made this one fail."""
        failed = [child for child in self.children if child.status == "failed"]
        # A delegate's failure is only something that its task was told.
        if failed and self.step.kind != "task":
            return min(failed, key=lambda child: child.state.order).cause()
        return self if self.status == "failed" and self.place.path else None


class _Nodes:
    """Those of one run."""

    def __init__(self, run_id: str, stored: Mapping[str, bytes]) -> None:
        self.run_id = run_id
        self.states = {path: decode_state(state) for path, state in stored.items()}
        self.states.setdefault("", decode_state(b'{"kind": "graph"}'))
        self.below: defaultdict[str, list[str]] = defaultdict(list)
        for path in filter(None, self.states):
            self.below[path.rpartition("/")[0]].append(path)
        self.statuses = {path: self._status(path) for path in self.states}

    def _doer(self, path: str) -> str:
        state = self.states[path]
        untroubled = isinstance(state, OnErrorState) and not state.handled and len(self.below[path]) == 1
        return self.below[path][0] if untroubled else path

    def _status(self, path: str) -> str:
        state = self.states[self._doer(path)]
        if isinstance(state, OnErrorState) and state.handled and state.status is Status.SUCCEEDED:
            return "handled"
        return "waiting" if isinstance(state, ChildRunState) and state.waiting else shown_status(state)

    def branch(self, path: str) -> Branch:
        doer = self._doer(path)
        counts = Counter(self.statuses[each] for each in self.below[doer])
        step = describe_step(self.run_id, doer, self.states[doer])
        ordered = dict(sorted(counts.items(), key=lambda count: _URGENCY.get(count[0], 5)))
        above, _, name = path.rpartition("/")
        noun = {"map": "item ", "task": "call "}.get(self.states[above].kind, "") if above in self.states else ""
        return Branch(NodeRef(self.run_id, path), noun + name, self.statuses[path], step, self.states[doer], ordered)

    def in_order(self, above: str) -> list[str]:
        """Items by their index, and all else as it began."""
        if isinstance(self.states[above], ForEachState):
            return sorted(self.below[above], key=lambda path: (len(path), path))

        def began(path: str) -> tuple[float, float, str]:
            state = self.states[path]
            at_once = state.ended_at and state.started_at in (None, state.ended_at)
            return state.started_at or state.ended_at or float("inf"), state.order if at_once else float("inf"), path

        return sorted(self.below[above], key=began)


async def read_tree(
    run: AsyncRun, *, items: int, under: str = "", page: int = 1, only: str = "", keep: NodeRef | None = None
) -> Branch:
    """Each branch shows up to `items` children of a for_each: those that went wrong or are still going come first.

    With `under`, the tree starts at that path, with one `page` of its children, `only` those of a status if given.
    The way to `keep` is never left out.
    """
    runs = {run.id: _Nodes(run.id, await run._desk.nodes(run.id))}
    if under not in runs[run.id].states:
        raise NotFound(f"run {run.id} has not reached a step {under}")

    def on_the_way(place: NodeRef) -> bool:
        if keep is None or keep.run == place.run:
            return keep is not None and f"{keep.path}/".startswith(f"{place.path}/")
        return any(path == place.path or path.startswith(f"{place.path}/") for path in exits(place.run, keep.run))

    known_exits: dict[str, list[str]] = {}

    def exits(run_id: str, goal: str) -> list[str]:
        if run_id not in known_exits:
            children = ((path, s.child) for path, s in runs[run_id].states.items() if isinstance(s, ChildRunState))
            known_exits[run_id] = [path for path, child in children if f"{goal}~".startswith(f"{child}~")]
        return known_exits[run_id]

    top = runs[run.id].branch(under)
    pending, size = deque([top]), 0
    while pending:
        branch = pending.popleft()
        inside = branch.inside
        needed = branch is top or on_the_way(branch.place)
        if inside.run not in runs:
            if not needed and (size >= _MOST_BRANCHES or sum(len(n.states) for n in runs.values()) >= _MOST_NODES):
                continue
            runs[inside.run] = _Nodes(inside.run, await run._desk.nodes(inside.run))
        nodes = runs[inside.run]
        paths = nodes.in_order(inside.path)
        if branch is top and under:
            listed = [path for path in paths if only in ("", nodes.statuses[path])]
            wanted = set(listed[(page - 1) * PAGE : page * PAGE])
        else:
            room = len(paths) if branch is top else items if branch.step.kind == "map" else PAGE
            room = room if needed else min(room, max(_MOST_BRANCHES - size, int(branch.status == "failed")))
            wanted = set(sorted(paths, key=lambda path: _URGENCY.get(nodes.statuses[path], 5))[:room])
        shown = [path for path in paths if path in wanted or (needed and on_the_way(NodeRef(inside.run, path)))]
        branch.children, branch.hidden = list(map(nodes.branch, shown)), len(paths) - len(shown)
        size += len(shown)
        pending += branch.children
    return top
