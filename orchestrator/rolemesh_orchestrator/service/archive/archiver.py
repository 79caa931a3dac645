"""The leader's thread for ended runs. It has each rewrite of a run prepared and staged; the loop only applies it.

The loop does that in small steps between its batches, when it holds no ended run in memory. So a run that is being
resumed is never swapped under it, and one that has been resumed no longer matches its seal.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial
from queue import Empty, SimpleQueue

import structlog

from rolemesh_broker.store.archive import files as shelf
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

_BATCH = 25
_BATCH_SECONDS = 2.0
"""After preparing runs for this long, the thread applies them and looks for requests."""

_LOOP_SECONDS = 0.02
"""After this long, the loop begins no more steps before its next batch."""

_POLL_SECONDS = 0.2
_LONGEST_PAUSE = 60.0
_CLOCK_SLACK = 0.05
"""The leader's idea of the store's clock may step back a little."""


class Archiver:
    def __init__(self, mesh: Mesh, name: str, store: LeaderStore) -> None:
        self._now, self._land = store.now, store.wait_for_commit
        self._connection = Connection(store.connection.url, mesh.name)
        self._trees = ArchiveStore(self._connection, mesh.name, name, store.epoch)
        self._on_loop = ArchiveStore(store.connection, mesh.name, name, store.epoch)
        folder = shelf.folder_for(mesh.archive.url, mesh.name) if mesh.archive else None
        after = mesh.archive.after if mesh.archive else 0
        policy = ArchivePolicy(mesh.name, name, store.epoch, folder, after, mesh.redact, mesh.redact_after)
        self._helper = HelperProcess(policy, self._connection, store.now)
        self._passes = {"archive": mesh.archive.after} if mesh.archive else {}
        if mesh.redact:  # Other fields make another pass, over all that is kept.
            self._passes[f"erase {jsonvalue.fingerprint(sorted(mesh.redact))}"] = mesh.redact_after
        self._steps: SimpleQueue[list[Callable[[], bool]]] = SimpleQueue()
        self._applied: SimpleQueue[list[bool]] = SimpleQueue()
        self._closed = threading.Event()
        self._next_pass = self._paused_until = self._pause = 0.0
        self._on_loop.publish(mesh.redact)
        threading.Thread(target=self._work, name="archivist", daemon=True).start()

    def close(self) -> None:
        """The thread is not waited for, as it may hang on the archive. Without the loop it can change no run."""
        self._closed.set()
        self._helper.close()

    def between_batches(self) -> None:
        if not self._steps.empty():
            self._land()
            began, results = time.monotonic(), []
            for step in self._steps.get():
                results.append(step())
                if time.monotonic() - began > _LOOP_SECONDS:
                    break
            self._applied.put(results)
        if self._passes and (now := self._now()) >= self._next_pass:
            self._next_pass = now + 0.2
            self._land()
            for name, after in self._passes.items():
                self._on_loop.collect(name, now - after - _CLOCK_SLACK)

    # The thread.

    def _work(self) -> None:
        rest = _POLL_SECONDS
        with closing(self._connection), closing(self._helper):
            while not self._closed.wait(rest):
                try:
                    self._finish_rewrites()  # Those that the last leader began.
                    self._helper.close_if_idle()
                    if admin_request := self._trees.next_admin_request():
                        self._answer(admin_request)
                    busy = self._now() >= self._paused_until and self._keep_house()
                    rest = 0 if admin_request or busy else _POLL_SECONDS
                except LeadershipLost:
                    return
                except Unavailable:  # The loop meets the same error, and reports it.
                    rest = 1
                except Exception:
                    log.exception("the archivist failed, and will try again")
                    rest = _LONGEST_PAUSE

    def _apply(self, swaps: list[StagedRewrite]) -> list[bool]:
        """Returns, once all rewrites are finished, whether each run was still as it had been read."""
        applied: list[bool] = []
        while len(applied) < len(swaps):
            applied += self._between_batches([partial(self._on_loop.apply, swap) for swap in swaps[len(applied) :]])
        self._finish_rewrites()
        return applied

    def _finish_rewrites(self) -> None:
        while self._trees.is_rewriting():
            with paced():
                self._between_batches([self._on_loop.advance])

    def _between_batches(self, steps: list[Callable[[], bool]]) -> list[bool]:
        """The loop takes the first step, and as many more as it has time for."""
        self._steps.put(steps)
        with suppress(Unavailable):  # The loop wakes by itself within a second.
            self._trees.wake_leader()
        while not self._closed.is_set():
            with suppress(Empty):
                return self._applied.get(timeout=0.5)
        raise LeadershipLost

    def _answer(self, stored: bytes) -> None:
        request_id, changed, failure = "", None, None
        try:
            request_id = (fields := jsonvalue.loads(stored))["request_id"]
            changed = self._carry_out(AdminRequest.model_validate(fields))
        except (LeadershipLost, Unavailable):
            raise
        except RolemeshError as error:
            failure = Failure.of(error)
        except Exception:
            if self._closed.is_set():  # That has stopped the helper. The next leader takes the request.
                raise LeadershipLost from None
            log.exception("a request about an ended run failed")
            failure = Failure.of(RolemeshError("the request failed. The orchestrator's log says why"))
        self._trees.answer(stored, request_id, ControlResponse(run_id=changed, error=failure))

    def _carry_out(self, admin_request: AdminRequest) -> str | None:
        """Returns the run's id if anything was changed."""
        before, changed = self._trees.overview(admin_request.run_id), None
        for swap in self._swaps_for(admin_request):
            if self._apply([swap]) != [True]:
                raise Conflict(f"run {admin_request.run_id} changed meanwhile, and was left as it is. Try again")
            changed = admin_request.run_id
        log.info("request carried out", action=admin_request.action, run_id=admin_request.run_id)
        after = self._trees.overview(admin_request.run_id)
        if (
            before
            and before.address
            and admin_request.action != "restore"
            and not (after and after.address == before.address)
        ):
            try:
                self._clear(before.address)
            except shelf.ArchiveError as error:
                message = f"that is done, but the run's old copy stays until the archive is back: {error}"
                raise shelf.ArchiveError(message) from None
        return changed

    def _swaps_for(self, admin_request: AdminRequest) -> Iterator[StagedRewrite]:
        """Each swap is to be applied before the next is asked for."""
        if (root := ids.root_of(admin_request.run_id)) != admin_request.run_id:
            raise InvalidInput(f"run {admin_request.run_id} is a child run. Name {root} instead")
        if admin_request.action == "delete":
            if not self._trees.has_deleted(admin_request.request_id):  # If it has, the id may now be a new run's.
                yield self._helper.call(RewritePreparer.delete, root, admin_request.request_id)
        elif admin_request.action == "redact":
            if swap := self._helper.call(RewritePreparer.redact, root, admin_request.fields):
                yield swap
        else:
            needed: str | None = root
            while needed:
                swap, needed = self._helper.call(RewritePreparer.restore, needed)
                if swap:
                    yield swap

    def _clear(self, address: str) -> None:
        shelf.delete(address)
        self._trees.unmark_orphaned(address)

    def _keep_house(self) -> bool:
        """Returns whether there may be more to do."""
        began = self._now()
        due, orphaned_files = self._trees.due(began, _BATCH), self._trees.orphaned_files(began, _BATCH)
        swaps: dict[str, StagedRewrite] = {}
        troubles: list[RolemeshError] = []
        for run_id in due:
            if trouble := self._prepare(run_id, began, swaps):
                troubles.append(trouble)
            if trouble or self._now() - began > _BATCH_SECONDS:
                break
        for run_id, applied in zip(swaps, self._apply(list(swaps.values())), strict=True):
            if applied:
                self._trees.settle(run_id, began)
        for address in orphaned_files:
            try:
                self._clear(address)
            except RolemeshError as error:
                troubles.append(error)
                self._trees.mark_orphaned(address, self._now() + _LONGEST_PAUSE)
                break
        if troubles:
            self._pause = min(_LONGEST_PAUSE, 2 * self._pause or 0.5)
            self._paused_until = self._now() + self._pause
            log.error("the archive is failing", error=str(troubles[0]), retry_in=self._pause)
        elif swaps:
            self._pause = 0
        return bool(due or orphaned_files)

    def _prepare(self, run_id: str, began: float, swaps: dict[str, StagedRewrite]) -> RolemeshError | None:
        """Returns the archive's error, if it has failed."""
        trouble = None
        try:
            if swap := self._helper.call(RewritePreparer.routine, run_id):
                swaps[run_id] = swap
            else:
                self._trees.settle(run_id, began)
            return None
        except (LeadershipLost, Unavailable):
            raise
        except (Conflict, NotFound):
            delay = min([_LONGEST_PAUSE, *self._passes.values()])
        except RolemeshError as error:
            delay, trouble = self._pause, error
        except Exception:
            if self._closed.is_set():
                raise LeadershipLost from None
            log.exception("cannot archive or redact a run", run_id=run_id)
            delay = 3600
        self._trees.set_due(run_id, self._now() + delay)
        return trouble
