"""The runs in the leader's memory: a bounded cache of the store, and the way that changes get back to it."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache

import structlog
from pydantic_core import to_json

from rolemesh_broker.store.keys import DEFINITION, HEAD
from rolemesh_broker.store.leader.commit import Commit
from rolemesh_broker.store.leader.store import LeaderStore
from rolemesh_orchestrator.engine.compiler import CompiledMesh
from rolemesh_orchestrator.engine.execution import Execution
from rolemesh_orchestrator.engine.tree import RunState
from rolemesh_orchestrator.service.observers import RunUpdate
from rolemesh_orchestrator.service.runs.loader import RunLoader
from rolemesh_protocol import ids
from rolemesh_protocol.bounds import KIB, MIB
from rolemesh_protocol.errors import Code
from rolemesh_protocol.messages.result import Failure
from rolemesh_protocol.runs.records import RunHead, RunStatus
from rolemesh_protocol.runs.states import encode_state

log = structlog.get_logger()

_BUDGET = 256 * MIB
_NODE_BYTES = 1500
_RUN_BYTES = 16 * KIB
"""More than a run takes. A full garbage collection stops the loop, for about 15 microseconds a run."""

_IDLE_SECONDS = 60
_PREFETCH = 50
_UNKNOWN = float("-inf")


@dataclass(slots=True)
class _Held:
    execution: Execution
    status: RunStatus | None
    """As stored. None for a run that is not stored yet."""
    pinned: bool
    timer: float | None
    """As stored: None for no timer."""
    weight: int = 0
    loader: RunLoader | None = None
    """Kept for a large run that had ended when it was read."""


class RunCache:
    def __init__(self, store: LeaderStore, plan: CompiledMesh) -> None:
        self._store = store
        self._current = plan
        self._plan = lru_cache(maxsize=32)(self._load_plan)
        self._held: OrderedDict[str, _Held] = OrderedDict()
        self._fetched: dict[str, dict[bytes, bytes] | None] = {}
        """The hashes read in this batch. None stands for a large run."""
        self._loaders: dict[str, RunLoader] = {}
        """The large runs that are being read, or are read and wait for their jobs."""
        self._touched: dict[str, _Held] = {}
        self._weight = 0

    def __contains__(self, run_id: str) -> bool:
        """Whether `prefetch` has nothing to do for the run."""
        return run_id in self._held or run_id in self._fetched or run_id in self._loaders

    def prefetch(self, run_ids: Iterator[str]) -> None:
        """Read the next few runs that will be needed in one round trip."""
        wanted: dict[str, None] = {}
        for run_id in run_ids:
            if run_id not in self:
                wanted[run_id] = None
                if len(wanted) == _PREFETCH:
                    break
        self._fetched.update(zip(wanted, self._store.small_runs(list(wanted)), strict=False))

    def is_loaded(self, run_id: str) -> bool:
        """Whether `get` is quick. If not, call `load_part` until it is."""
        if run_id in self._held:
            return True
        if run_id not in self:
            self.prefetch(iter([run_id]))
        loader = self._loaders.get(run_id)
        return loader.done if loader else self._fetched[run_id] is not None

    def parts_loaded(self, run_id: str) -> int:
        return self._loaders[run_id].parts_loaded if run_id in self._loaders else 0

    def load_part(self, run_id: str) -> None:
        if run_id not in self._loaders:
            self._loaders[run_id] = RunLoader(self._plan, self._store.large_run(run_id))
        self._loaders[run_id].load_part()

    def give_up_loading(self, run_id: str, now: float, error: Failure, *, cancelled: bool = False) -> None:
        """Hold the run without its nodes and values, and fail it unless it has ended."""
        self._loaders.pop(run_id, None)
        stored, definition = self._store.run_fields(run_id, [HEAD, DEFINITION])
        if stored is None:
            self._fetched[run_id] = {}
        elif run_id not in self._held:
            execution = Execution(RunHead.model_validate_json(stored), self._current, {}, {})
            execution.unreadable = error
            held = self._touched[run_id] = self._hold(execution, definition is not None, now)
            held.timer = _UNKNOWN
            if not execution.run.head.status.ended:
                execution.abandon(error, cancelled=cancelled)

    def get(self, run_id: str, now: float) -> Execution | None:
        """The run, which is saved with this batch."""
        held = self._held.get(run_id) or self._load(run_id, now)
        if held is None:
            return None
        self._touched[run_id] = held
        held.execution.run.now = now
        return held.execution

    def adopt(self, execution: Execution) -> None:
        """Take in a run that the engine has just made."""
        self._held[execution.run.id] = self._touched[execution.run.id] = _Held(execution, None, False, None)

    def timer_fired(self, run_id: str) -> None:
        self._held[run_id].timer = _UNKNOWN

    def _load_plan(self, digest: str | None) -> CompiledMesh:
        if digest is None or digest == self._current.digest:
            return self._current
        encoded = self._store.definition(digest)
        if encoded is None:
            raise LookupError(f"its definition {digest} is not in the store")
        return CompiledMesh(encoded)

    def _load(self, run_id: str, now: float) -> _Held | None:
        while not self.is_loaded(run_id):
            self.load_part(run_id)
        fields = self._fetched.pop(run_id, None)
        large = self._loaders.pop(run_id, None)
        loader = large or RunLoader(self._plan, iter([fields or {}]))
        while not loader.done:
            loader.load_part()
        if (execution := loader.execution) is None:
            self._fetched[run_id] = {}
            return None
        ended = execution.run.head.status.ended
        if large and ended and not large.is_current(self._store, run_id):
            return self._load(run_id, now)
        held = self._hold(execution, loader.pinned, now)
        if execution.unreadable and not ended:
            held.timer = _UNKNOWN
            execution.abandon(execution.unreadable)
        held.loader = large if ended else None
        return held

    def _hold(self, execution: Execution, pinned: bool, now: float) -> _Held:
        run = execution.run
        held = self._held[run.id] = _Held(execution, run.head.status, pinned, _UNKNOWN if run.nodes else None)
        run.now = now
        return held

    def news(self) -> list[RunUpdate]:
        """What `save` is about to add to the histories."""
        runs = (held.execution.run for held in self._touched.values())
        return [
            RunUpdate(run, run.changes.history.copy(), run.head.status.ended) for run in runs if run.changes.history
        ]

    def save(self, commit: Commit, carry_out: Callable[[Execution], None]) -> None:
        """`carry_out` takes the commands of the runs that were failed here, outside any job."""
        pins: defaultdict[CompiledMesh, list[str]] = defaultdict(list)
        for held in list(self._touched.values()):
            if held.execution.run.commands:
                carry_out(held.execution)
            try:
                self._save(held, commit)
            except Exception as error:
                log.exception("cannot store a run", run_id=held.execution.run.id)
                if failed := self._fail_as_stored(held.execution.run, error):
                    carry_out(failed.execution)
                    self._save(failed, commit)
                continue
            head = held.execution.run.head
            if head.definition and not held.pinned and not head.depth:
                held.pinned = True
                pins[held.execution.plan].append(head.id)
        for plan, run_ids in pins.items():
            commit.pin(run_ids, plan.digest, plan.encoded)

    def _fail_as_stored(self, run: RunState, error: Exception) -> _Held | None:
        """A run whose changes cannot be encoded would stop every leader in turn. Drop the changes, and fail it."""
        self._weight -= self._held.pop(run.id).weight
        del self._touched[run.id]
        failure = Failure(code=Code.INTERNAL_ERROR, message=f"the run's state cannot be stored: {type(error).__name__}")
        self.give_up_loading(run.id, run.now, failure)
        return self._touched.get(run.id)

    def _save(self, held: _Held, commit: Commit) -> None:
        run = held.execution.run
        head, changes, values = run.head, run.changes, run.values
        ended = head.status.ended
        nodes = {path: encode_state(run.nodes[path].state) if path in run.nodes else None for path in changes.paths}
        unsaved = ((digest, values.encoded[digest]) for digest in values.unsaved)
        commit.save_run(head, nodes, unsaved, list(map(to_json, changes.history)))
        if head.status is not held.status or (ended and changes.history):
            commit.index_run(head, held.status)
        if ended and changes.history and changes.history[-1]["type"] == f"run_{head.status}":
            fields = {"step": head.error.step, "code": head.error.code} if head.error else {}
            trace_id = ids.trace_of(head.traceparent)
            log.info(f"run {head.status}", trace_id=trace_id, run_id=run.id, workflow=head.workflow, **fields)
        held.status = head.status
        changes.paths.clear()
        changes.history.clear()
        values.unsaved.clear()
        # A stored timer may be early, which costs one look at the run. That saves a write for most events.
        timer = None if ended else run.next_timer()
        wanted = timer and timer[0]
        if run.paused:  # Its timer brings it its next slice, under this leader or the next.
            wanted = min(run.now, wanted or run.now)
        late = wanted is not None and (held.timer is None or wanted < held.timer)
        if late or held.timer == _UNKNOWN or (ended and held.timer is not None):
            commit.set_timer(run.id, wanted)
            held.timer = wanted

    def trim(self, now: float, is_needed: Callable[[str], bool]) -> list[RunState]:
        """After `save`, let go of runs that have ended, only wait, or have no room. The caller releases them."""
        gone = []
        for run_id, held in self._touched.items():
            run = held.execution.run
            self._weight -= held.weight
            if run.head.status.ended:
                del self._held[run_id]
                if held.loader and is_needed(run_id):  # Or else each of its waiting jobs might read it again.
                    held.loader.stored_head = run.head.encode()
                    self._loaders[run_id] = held.loader
                else:
                    gone.append(run)
            else:
                held.weight = _RUN_BYTES + 2 * run.values.size + _NODE_BYTES * len(run.nodes)
                self._weight += held.weight
                self._held.move_to_end(run_id)
        while self._held:
            run_id, held = next(iter(self._held.items()))
            idle = now - held.execution.run.now
            # A run too large for the budget stays while it is busy, or each of its events would reload it.
            if idle < _IDLE_SECONDS and (self._weight <= _BUDGET or (held.weight > MIB and idle < 5) or not idle):
                break
            self._weight -= self._held.pop(run_id).weight
            gone.append(held.execution.run)
        self._touched.clear()
        self._fetched.clear()
        self._loaders = {run_id: loader for run_id, loader in self._loaders.items() if is_needed(run_id)}
        return gone
