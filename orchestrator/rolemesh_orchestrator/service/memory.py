"""The runs in the leader's memory: a bounded cache of the store, and the way that changes get back to it."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import structlog
from pydantic_core import to_json

from rolemesh_broker.store.archive.copies import ARCHIVE
from rolemesh_broker.store.commit import Commit
from rolemesh_broker.store.leader import Deposed, Leadership
from rolemesh_broker.store.runs import StoredRun
from rolemesh_orchestrator.engine.compile import Plan
from rolemesh_orchestrator.engine.lifecycle import Execution
from rolemesh_orchestrator.engine.run import Run
from rolemesh_orchestrator.engine.state import decode_state, encode_state
from rolemesh_orchestrator.service.observers import News
from rolemesh_protocol.bounds import MIB
from rolemesh_protocol.errors import Code, Unavailable
from rolemesh_protocol.messages import ids
from rolemesh_protocol.messages.records import RunStatus
from rolemesh_protocol.messages.result import Failure

log = structlog.get_logger()

_BUDGET = 256 * MIB
_NODE_BYTES = 1500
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


class Memory:
    def __init__(self, store: Leadership, plan: Plan) -> None:
        self._store = store
        self._current = plan
        self._plan = lru_cache(maxsize=32)(self._load_plan)
        self._held: OrderedDict[str, _Held] = OrderedDict()
        self._fetched: dict[str, dict[bytes, bytes]] = {}
        self._touched: dict[str, _Held] = {}
        self._weight = 0
        self.loaded_bytes = 0
        """In this batch."""

    def __contains__(self, run_id: str) -> bool:
        return run_id in self._held or run_id in self._fetched

    def prefetch(self, run_ids: Iterator[str]) -> None:
        """Read the next few runs that will be needed in one round trip."""
        wanted: dict[str, None] = {}
        for run_id in run_ids:
            if run_id not in self:
                wanted[run_id] = None
                if len(wanted) == _PREFETCH:
                    break
        for run_id, stored in zip(wanted, self._store.runs(list(wanted)), strict=True):
            self._fetched[run_id] = stored
            self.loaded_bytes += sum(map(len, stored.values()))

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

    def _load_plan(self, digest: str) -> Plan:
        if digest == self._current.digest:
            return self._current
        encoded = self._store.definition(digest)
        if encoded is None:
            raise LookupError(f"its definition {digest} is not in the store")
        return Plan(encoded)

    def _load(self, run_id: str, now: float) -> _Held | None:
        if run_id not in self._fetched:
            self.prefetch(iter([run_id]))
        if not (fields := self._fetched.pop(run_id)) or ARCHIVE.encode() in fields:
            return None
        stored = StoredRun.of(fields)
        head, status = stored.head, stored.head.status
        try:
            states = {path: decode_state(state) for path, state in stored.nodes.items()}
            execution = Execution(head, self._plan(head.definition or self._current.digest), stored.values, states)
        except (Deposed, Unavailable):
            raise
        except Exception as error:
            log.exception("cannot read a run", run_id=run_id)
            execution = Execution(head, self._current, stored.values, {})
            execution.run.now = now
            if not status.ended:
                message = f"the stored run cannot be read: {error!r}"
                execution.abandon(Failure(code=Code.INTERNAL_ERROR, message=message))
        held = _Held(execution, status, stored.pinned, _UNKNOWN if stored.nodes else None)
        self._held[run_id] = held
        return held

    def news(self) -> list[News]:
        """What `save` is about to add to the histories."""
        runs = (held.execution.run for held in self._touched.values())
        return [News(run, run.changes.history.copy(), run.head.status.ended) for run in runs if run.changes.history]

    def save(self, commit: Commit) -> None:
        pins: defaultdict[Plan, list[str]] = defaultdict(list)
        for held in self._touched.values():
            self._save(held, commit)
            head = held.execution.run.head
            if head.definition and not held.pinned and not head.depth:
                held.pinned = True
                pins[held.execution.plan].append(head.id)
        for plan, run_ids in pins.items():
            commit.pin(run_ids, plan.digest, plan.encoded)

    def _save(self, held: _Held, commit: Commit) -> None:
        run = held.execution.run
        head, changes, values = run.head, run.changes, run.values
        nodes = {path: encode_state(run.nodes[path].state) if path in run.nodes else None for path in changes.paths}
        unsaved = ((digest, values.encoded[digest]) for digest in values.unsaved)
        commit.save_run(head, nodes, unsaved, list(map(to_json, changes.history)))
        if head.status is not held.status or (head.status.ended and changes.history):
            commit.index_run(head, held.status)
        if head.status.ended and changes.history and changes.history[-1]["type"] == f"run_{head.status}":
            fields = {"step": head.error.step, "code": head.error.code} if head.error else {}
            trace_id = ids.trace_of(head.traceparent)
            log.info(f"run {head.status}", trace_id=trace_id, run_id=run.id, workflow=head.workflow, **fields)
        held.status = head.status
        changes.paths.clear()
        changes.history.clear()
        values.unsaved.clear()
        # A stored timer may be early, which costs one look at the run. That saves a write for most events.
        timer = None if head.status.ended else run.next_timer()
        wanted = timer and timer[0]
        late = wanted is not None and (held.timer is None or wanted < held.timer)
        if late or held.timer == _UNKNOWN or (head.status.ended and held.timer is not None):
            commit.set_timer(run.id, wanted)
            held.timer = wanted

    def trim(self, now: float) -> list[Run]:
        """After `save`, let go of runs that have ended, only wait, or have no room. The caller releases them."""
        gone = []
        for run_id, held in self._touched.items():
            run = held.execution.run
            self._weight -= held.weight
            if run.head.status.ended:
                del self._held[run_id]
                gone.append(run)
            else:
                held.weight = 2 * run.values.size + _NODE_BYTES * len(run.nodes)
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
        self.loaded_bytes = 0
        return gone
