"""The archiver is the leader's background thread for ended runs.

The thread prepares and stages each rewrite of a run. The leader's loop applies the rewrite in small steps between its
batches, when the run cache holds no ended run. A rewrite therefore never changes a run that is being resumed, and it is
refused if the run was resumed after it had been read.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial
from queue import Empty, SimpleQueue

import structlog

from rolemesh_broker.store.archive import files
from rolemesh_broker.store.archive.copies import AdminRequest
from rolemesh_broker.store.archive.rewrite import paced
from rolemesh_broker.store.archive.store import ArchiveStore, StagedRewrite
from rolemesh_broker.store.connection import Connection
from rolemesh_broker.store.leader.store import LeadershipLost, LeaderStore
from rolemesh_orchestrator.service.archive.helper_process import HelperProcess
from rolemesh_orchestrator.service.archive.preparer import ArchivePolicy, RewritePreparer
from rolemesh_protocol import ids, jsonvalue
from rolemesh_protocol.errors import Conflict, InvalidInput, NotFound, RolemeshError, Unavailable
from rolemesh_protocol.inbox.events import ControlResponse
from rolemesh_protocol.mesh.model import Mesh
from rolemesh_protocol.messages.result import Failure

log = structlog.get_logger()

_RUNS_IN_A_ROUND = 25
_ROUND_SECONDS = 2.0
"""After preparing rewrites for this long, the thread has them applied, and then looks for admin requests."""

_LOOP_SECONDS = 0.02
"""After this long, the leader's loop begins no more steps before its next batch."""

_POLL_SECONDS = 0.2
_LONGEST_PAUSE = 60.0
_CLOCK_SLACK = 0.05
"""The leader's estimate of the store's clock may step back by this much."""


class Archiver:
    """The archiver applies the `archive` and `redact` settings to ended runs, and carries out admin requests."""

    def __init__(self, mesh: Mesh, name: str, leader: LeaderStore) -> None:
        self._leader = leader
        self._connection = Connection(leader.connection.url, mesh.name)
        self._store = ArchiveStore(self._connection, mesh.name, name, leader.epoch)
        self._loop_store = ArchiveStore(leader.connection, mesh.name, name, leader.epoch)
        """Only the leader's loop uses this store, and only the thread uses the other."""
        folder = files.folder_for(mesh.archive.url, mesh.name) if mesh.archive else None
        after = mesh.archive.after if mesh.archive else 0
        policy = ArchivePolicy(mesh.name, name, leader.epoch, folder, after, mesh.redact, mesh.redact_after)
        self._helper = HelperProcess(policy, self._connection, leader.now)
        self._scans = {"archive": after} if mesh.archive else {}
        """By the name of each scan of ended runs, the age at which the scan makes a run due."""
        if mesh.redact:  # The name depends on the fields, so that a change of them scans all runs again.
            self._scans[f"erase {jsonvalue.fingerprint(sorted(mesh.redact))}"] = mesh.redact_after
        self._steps: SimpleQueue[list[Callable[[], bool]]] = SimpleQueue()
        self._step_results: SimpleQueue[list[bool]] = SimpleQueue()
        self._closed = threading.Event()
        self._next_scan = self._paused_until = self._pause = 0.0
        self._loop_store.publish(mesh.redact)
        threading.Thread(target=self._work, name="archiver", daemon=True).start()

    def close(self) -> None:
        """Stop the thread, but do not wait, as it may hang on the archive. It can change no run without the loop."""
        self._closed.set()
        self._helper.close()

    def between_batches(self) -> None:
        """Apply the thread's steps, and scan for due runs. The loop calls this. The thread runs the rest."""
        if not self._steps.empty():
            self._leader.wait_for_commit()
            ends_at = time.monotonic() + _LOOP_SECONDS
            results = []
            for step in self._steps.get():
                results.append(step())
                if time.monotonic() > ends_at:
                    break
            self._step_results.put(results)
        if self._scans and (now := self._leader.now()) >= self._next_scan:
            self._next_scan = now + 0.2
            self._leader.wait_for_commit()
            for name, after in self._scans.items():
                self._loop_store.collect(name, now - after - _CLOCK_SLACK)

    def _work(self) -> None:
        wait = _POLL_SECONDS
        with closing(self._connection), closing(self._helper):
            while not self._closed.wait(wait):
                try:
                    self._finish_rewrites()  # The last leader may have left some unfinished.
                    self._helper.close_if_idle()
                    if request := self._store.next_admin_request():
                        self._answer(request)
                    busy = self._leader.now() >= self._paused_until and self._process_due_runs()
                    wait = 0 if request or busy else _POLL_SECONDS
                except LeadershipLost:
                    return
                except Unavailable:  # The loop gets the same error, and reports it.
                    wait = 1
                except Exception:
                    log.exception("the archivist failed, and will try again")
                    wait = _LONGEST_PAUSE

    def _apply(self, rewrites: list[StagedRewrite]) -> list[bool]:
        """Apply the rewrites and wait for them. Return False for each run that had changed since it was read."""
        steps: list[Callable[[], bool]] = [partial(self._loop_store.apply, each) for each in rewrites]
        applied: list[bool] = []
        while remaining := steps[len(applied) :]:
            applied += self._run_on_loop(remaining)
        self._finish_rewrites()
        return applied

    def _finish_rewrites(self) -> None:
        while self._store.is_rewriting():
            with paced():
                self._run_on_loop([self._loop_store.advance])

    def _run_on_loop(self, steps: list[Callable[[], bool]]) -> list[bool]:
        """Have the loop run the first step, and as many more as it has time for. Return their results."""
        self._steps.put(steps)
        with suppress(Unavailable):  # The loop wakes by itself within a second.
            self._store.wake_leader()
        while not self._closed.is_set():
            with suppress(Empty):
                return self._step_results.get(timeout=0.5)
        raise LeadershipLost

    def _answer(self, stored: bytes) -> None:
        request_id = ""
        try:
            fields = jsonvalue.loads(stored)
            request_id = fields["request_id"]
            response = ControlResponse(run_id=self._carry_out(AdminRequest.model_validate(fields)))
        except (LeadershipLost, Unavailable):
            raise
        except RolemeshError as error:
            response = ControlResponse(error=Failure.of(error))
        except Exception:
            if self._closed.is_set():  # Closing has killed the helper process. The next leader takes the request.
                raise LeadershipLost from None
            log.exception("a request about an ended run failed")
            failure = Failure.of(RolemeshError("the request failed. The orchestrator's log says why"))
            response = ControlResponse(error=failure)
        self._store.answer(stored, request_id, response)

    def _carry_out(self, request: AdminRequest) -> str | None:
        """Carry out the request, and return the run's id if anything was changed."""
        old_file = self._file_of(request.run_id)
        changed = None
        for rewrite in self._rewrites_for(request):
            if self._apply([rewrite]) != [True]:
                raise Conflict(f"run {request.run_id} changed meanwhile, and was left as it is. Try again")
            changed = request.run_id
        log.info("request carried out", action=request.action, run_id=request.run_id)
        if old_file and request.action != "restore" and self._file_of(request.run_id) != old_file:
            try:
                self._delete_file(old_file)
            except files.ArchiveError as error:
                message = f"that is done, but the run's old copy stays until the archive is back: {error}"
                raise files.ArchiveError(message) from None
        return changed

    def _rewrites_for(self, request: AdminRequest) -> Iterator[StagedRewrite]:
        """Yield the rewrites that the request needs. The caller applies each one before it asks for the next."""
        if (root := ids.root_of(request.run_id)) != request.run_id:
            raise InvalidInput(f"run {request.run_id} is a child run. Name {root} instead")
        if request.action == "delete":
            if not self._store.has_deleted(request.request_id):  # After the deletion, a new run may have taken the id.
                yield self._helper.call(RewritePreparer.delete, root, request.request_id)
        elif request.action == "redact":
            if rewrite := self._helper.call(RewritePreparer.redact, root, request.fields):
                yield rewrite
        else:
            needed: str | None = root
            while needed:
                rewrite, needed = self._helper.call(RewritePreparer.restore, needed)
                if rewrite:
                    yield rewrite

    def _file_of(self, run_id: str) -> str:
        overview = self._store.overview(run_id)
        return overview.address if overview else ""

    def _delete_file(self, address: str) -> None:
        files.delete(address)
        self._store.unmark_orphaned(address)

    def _process_due_runs(self) -> bool:
        """Archive or redact some due runs, and delete some orphaned files. Return whether there may be more to do."""
        began = self._leader.now()
        due = self._store.due(began, _RUNS_IN_A_ROUND)
        orphaned_files = self._store.orphaned_files(began, _RUNS_IN_A_ROUND)
        rewrites: dict[str, StagedRewrite] = {}
        archive_error = None
        for run_id in due:
            archive_error = self._prepare(run_id, began, rewrites)
            if archive_error or self._leader.now() - began > _ROUND_SECONDS:
                break
        for run_id, applied in zip(rewrites, self._apply(list(rewrites.values())), strict=True):
            if applied:
                self._store.settle(run_id, began)
        for address in orphaned_files:
            try:
                self._delete_file(address)
            except RolemeshError as error:
                archive_error = archive_error or error
                self._store.mark_orphaned(address, self._leader.now() + _LONGEST_PAUSE)
                break
        if archive_error:
            self._pause = min(_LONGEST_PAUSE, 2 * self._pause or 0.5)
            self._paused_until = self._leader.now() + self._pause
            log.error("the archive is failing", error=str(archive_error), retry_in=self._pause)
        elif rewrites:
            self._pause = 0
        return bool(due or orphaned_files)

    def _prepare(self, run_id: str, began: float, rewrites: dict[str, StagedRewrite]) -> RolemeshError | None:
        """Add the run's rewrite to `rewrites`, or postpone the run. Return the archive's error if it has failed."""
        archive_error = None
        try:
            if rewrite := self._helper.call(RewritePreparer.apply_policy, run_id):
                rewrites[run_id] = rewrite
            else:
                self._store.settle(run_id, began)
            return None
        except (LeadershipLost, Unavailable):
            raise
        except (Conflict, NotFound):
            delay = min([_LONGEST_PAUSE, *self._scans.values()])
        except RolemeshError as error:
            delay = self._pause
            archive_error = error
        except Exception:
            if self._closed.is_set():
                raise LeadershipLost from None
            log.exception("cannot archive or redact a run", run_id=run_id)
            delay = 3600
        self._store.set_due(run_id, self._leader.now() + delay)
        return archive_error
