"""The archiver is the leader's background thread for ended runs.

It moves them to the history database, redacts them, applies `retention` to the moved ones, and answers admin requests.
Its helper process does the heavy work, and the leader's loop makes the changes in Redis.
"""

import threading
from contextlib import closing

import structlog

from rolemesh_broker.database import archive
from rolemesh_broker.store.archive.reader import ReadLimitExceeded
from rolemesh_broker.store.archive.store import ArchiveStore, PendingWork
from rolemesh_broker.store.archive.usage import close_usage_batch
from rolemesh_broker.store.connection import Connection
from rolemesh_broker.store.leader.store import LeadershipLost, LeaderStore
from rolemesh_orchestrator.service.archive.admin_requests import AdminRequests
from rolemesh_orchestrator.service.archive.duty import LONGEST_PAUSE, Duty
from rolemesh_orchestrator.service.archive.helper_process import HelperProcess
from rolemesh_orchestrator.service.archive.loop_steps import LoopSteps
from rolemesh_orchestrator.service.archive.mover import Round
from rolemesh_orchestrator.service.archive.policy import FILLING_MOVE_AFTER, FILLING_SHARE, ArchivePolicy
from rolemesh_orchestrator.service.archive.preparer import RewritePreparer
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.bounds import MIB
from rolemesh_protocol.errors import Conflict, NotFound, Unavailable
from rolemesh_protocol.mesh.model import Mesh

log = structlog.get_logger()

_MOST_RUNS = 200
_BATCH_BYTES = 16 * MIB
"""A batch has as many runs as would have made the last batch this large, and at most _MOST_RUNS."""

_POLL_SECONDS = 0.2
_EAGER_POLL_SECONDS = 0.01
"""The thread polls this often for a second after an admin request, as a client often sends many in a row."""

_QUIET_START_SECONDS = 2.0
"""Nothing moves in a term's first seconds, so that starting the helper process does not slow down a short command."""

_RETRY_SECONDS = 60.0
_USAGE_SECONDS = 15.0
"""Usage moves this often, or as soon as ended runs do."""
_CLOCK_SLACK = 0.05
"""The leader's estimate of the store's clock may step back by this much."""

_MOVE_SCAN = "move"
_EARLY_SCAN = "move early"


class Archiver:
    """The archiver applies the settings for ended runs, for one term."""

    def __init__(self, mesh: Mesh, database_url: str | None, name: str, leader: LeaderStore) -> None:
        self._leader = leader
        self._policy = policy = ArchivePolicy.of(mesh, database_url, name, leader.epoch)
        self._connection = Connection(leader.connection.url, mesh.name)
        self._store = ArchiveStore(self._connection, name, leader.epoch)
        self._loop_store = ArchiveStore(leader.connection, name, leader.epoch)
        """Only the leader's loop uses this store, and only the thread uses the other."""
        self._loop = LoopSteps(leader, self._loop_store, self._store)
        self._helper = HelperProcess(policy, self._connection, leader.now)
        self._requests = AdminRequests(self._store, self._helper, self._loop, self._erase_old_copy)
        self._scans = {_MOVE_SCAN: policy.move_after} if database_url else {}
        """By the name of each scan of ended runs, the age at which the scan makes a run due."""
        if mesh.redact:  # The name depends on the fields, so that a change of them scans all runs again.
            self._scans[f"erase {jsonvalue.fingerprint(sorted(mesh.redact))}"] = policy.redact_after
        self._is_filling = False
        self._batch_size = _MOST_RUNS
        self._failed_runs: dict[str, None] = {}
        """The runs that failed when they were tried alone. They come last, so that they hold up no others."""
        self._began = leader.now()
        self._paused_until = self._began + min(_QUIET_START_SECONDS, policy.move_after, policy.redact_after)
        self._next_scan = self._next_expiry = 0.0
        self._moving = Duty(self._process_due_runs, leader.now)
        in_database = (self._delete_copies, self._move_records, self._scan_database) if database_url else ()
        self._other_duties = [Duty(work, leader.now) for work in (self._delete_old_files, *in_database)]
        self._is_behind = False
        self._pending: PendingWork
        """What the other duties have to do. Each round reads it anew."""
        self._loop_store.set_redacted_fields(mesh.redact)
        if not database_url:
            self._loop_store.restart_scans(_MOVE_SCAN, _EARLY_SCAN)
        else:  # Redis may have been restored, with an open batch that the database has since taken.
            close_usage_batch(leader.connection)
        self._usage_moved_at = self._began
        threading.Thread(target=self._work, name="archiver", daemon=True).start()

    def close(self) -> None:
        """Stop the thread, but do not wait, as it may hang on the archive. It can change no run without the loop."""
        self._loop.closed.set()
        self._helper.close()

    def between_batches(self) -> None:
        """Apply the thread's next step, and scan for due runs. The loop calls this. The thread runs the rest."""
        self._loop.run_next()
        if self._scans and (now := self._leader.now()) >= self._next_scan:
            self._next_scan = now + _POLL_SECONDS
            self._leader.wait_for_commit()
            ended_by = {name: now - after for name, after in self._scans.items()}
            if self._policy.database_url:  # This also finds the runs that format 1 archived, which move at any age.
                ended_by[_EARLY_SCAN] = now - FILLING_MOVE_AFTER if self._is_filling else self._began
            self._loop_store.collect({name: at - _CLOCK_SLACK for name, at in ended_by.items()})

    def _work(self) -> None:
        wait = _POLL_SECONDS
        eager_until = next_round = 0.0
        with closing(self._connection), closing(self._helper):
            while not self._loop.closed.wait(wait):
                try:
                    self._loop.finish_rewrites()  # The last leader may have left some unfinished.
                    self._helper.close_if_idle()
                    if answered := self._requests.answer_next():
                        eager_until = self._leader.now() + 1
                    if self._leader.now() >= max(next_round, self._paused_until):
                        next_round = 0 if self._try_round() else self._leader.now() + _POLL_SECONDS
                    wait = _EAGER_POLL_SECONDS if self._leader.now() < eager_until else _POLL_SECONDS
                    if answered or self._leader.now() >= max(next_round, self._paused_until):
                        wait = 0
                except LeadershipLost:
                    return
                except Unavailable:  # The loop gets the same error, and reports it.
                    wait = 1
                except Exception:
                    if not self._loop.closed.is_set():
                        log.exception("the archiver failed, and will try again")
                    self._paused_until = self._leader.now() + LONGEST_PAUSE

    def _try_round(self) -> bool:
        """Do some of the pending work. Return whether there is more to do at once."""
        self._is_behind = self._moving.run()
        self._pending = self._store.pending_work(self._leader.now(), _MOST_RUNS)
        results = [duty.run() for duty in self._other_duties]
        return self._is_behind or any(results)

    def _process_due_runs(self) -> bool:
        self._is_filling = bool(self._policy.database_url) and self._store.memory_share() > FILLING_SHARE
        size = self._batch_size
        due = self._store.due(self._leader.now(), size + len(self._failed_runs))
        self._failed_runs = {run_id: None for run_id in self._failed_runs if run_id in due}
        batch = [run_id for run_id in due if run_id not in self._failed_runs][:size] or list(self._failed_runs)[:1]
        if not batch:
            return False
        move_after = min(self._policy.move_after, FILLING_MOVE_AFTER) if self._is_filling else self._policy.move_after
        try:
            done = self._process(batch, move_after)
        except ReadLimitExceeded:
            self._batch_size = max(1, len(batch) // 8)
            return True
        except Exception:
            self._batch_size = 1
            if len(batch) == 1 and len(self._failed_runs) < _MOST_RUNS:
                self._failed_runs.pop(batch[0], None)
                self._failed_runs[batch[0]] = None
            elif len(batch) == 1:
                self._store.set_due({batch[0]: self._leader.now() + _RETRY_SECONDS})
            raise
        fitting = len(batch) * _BATCH_BYTES // max(1, done.size)
        self._batch_size = max(1, min(_MOST_RUNS, 4 * size, fitting))
        return len(due) >= size

    def _process(self, run_ids: list[str], move_after: float) -> Round:
        limit = 4 * _BATCH_BYTES if len(run_ids) > 1 else float("inf")
        done = self._helper.call_within(limit, RewritePreparer.copy_due_runs, run_ids, move_after)
        self._loop.move(done.moves)
        if done.unreadable:
            run_id, error = next(iter(done.unreadable.items()))
            log.error("stored runs cannot be read", runs=len(done.unreadable), run_id=run_id, error=error)
        for run_id in done.to_redact:
            try:
                linked = self._helper.call(RewritePreparer.linked_runs, run_id, self._policy.redact)
                for each in linked.ids:
                    if rewrite := self._helper.call(RewritePreparer.redact, each, self._policy.redact, linked.secrets):
                        self._loop.apply(rewrite)
            except (Conflict, NotFound):
                self._store.set_due({run_id: self._leader.now() + min(_RETRY_SECONDS, self._policy.redact_after)})
        return done

    def _delete_old_files(self) -> bool:
        for address in self._pending.orphaned_files:
            self._store.postpone_orphaned_file(address, self._leader.now() + _RETRY_SECONDS)
            self._delete_file(address)
        return bool(self._pending.orphaned_files)

    def _delete_copies(self) -> bool:
        """Delete expired runs and orphaned copies. This makes room in a database that is too full for anything else."""
        now = self._leader.now()
        overdue = now - self._policy.retention - (self._pending.oldest_moved or now)
        if expires := overdue >= 0 and now >= self._next_expiry:
            self._helper.call(RewritePreparer.expire)
            self._next_expiry = now + 1 if overdue < LONGEST_PAUSE else 0
        # A redacted run is due, and its move replaces its old copy.
        if deletes := bool(self._pending.orphaned_copies) and not self._is_behind:
            self._helper.call(RewritePreparer.delete_copies, self._pending.orphaned_copies)
        return expires or deletes

    def _move_records(self) -> bool:
        now = self._leader.now()
        if self._pending.audit_entries:
            self._helper.call(RewritePreparer.move_audit_entries)
        if self._pending.has_usage and now - self._usage_moved_at >= min(_USAGE_SECONDS, self._policy.move_after):
            self._helper.call(RewritePreparer.move_usage)
            self._usage_moved_at = now
        return False

    def _scan_database(self) -> bool:
        """Look for runs that have new fields to redact, and for runs that Redis has lost."""
        pending = self._pending
        if rescans := not self._is_behind and pending.rescan_until is not None:
            self._helper.call(RewritePreparer.rescan, pending)
        # A SQLite database is searched only once a run has moved, so a new local stack starts no helper process for it.
        is_sqlite = (self._policy.database_url or "").startswith("sqlite")
        if recovers := (pending.oldest_moved is not None or not is_sqlite) and pending.recovery_after is not None:
            self._helper.call(RewritePreparer.recover, pending.recovery_after or "")
        return rescans or recovers

    def _erase_old_copy(self, run_id: str, old_file: str, scrub_later: bool) -> None:
        """After a run was deleted or redacted, remove what it left outside Redis."""
        if old_file:
            self._delete_file(old_file)
        if versions := self._store.orphaned_copies([run_id]):
            # Replacing the copy is safer than deleting it first, as a failover of Redis can undo the redaction.
            self._loop.move(self._helper.call(RewritePreparer.copy_due_runs, [run_id], 0).moves)
            self._helper.call(RewritePreparer.delete_copies, versions, scrub_later=scrub_later)

    def _delete_file(self, address: str) -> None:
        archive.delete(address)
        self._store.forget_orphaned_file(address)
