"""This module is the one path by which the service calls the engine on a run."""

from collections.abc import Callable
from dataclasses import dataclass

import structlog

from rolemesh_broker.store.leader.store import LeadershipLost
from rolemesh_orchestrator.engine.execution import Execution
from rolemesh_orchestrator.service.batches.batch import Batch
from rolemesh_orchestrator.service.batches.commands import CommandExecutor
from rolemesh_orchestrator.service.runs.cache import RunCache
from rolemesh_protocol.errors import Code, Unavailable
from rolemesh_protocol.messages.result import Failure

log = structlog.get_logger()


@dataclass(frozen=True)
class EngineRunner:
    """The engine runner gets a run from the run cache, calls the engine on it, and executes the resulting commands."""

    runs: RunCache
    commands: CommandExecutor

    def apply(self, batch: Batch, run_id: str, action: Callable[[Execution], object]) -> bool:
        """Call `action` on the run, and return whether the run exists. A bug in the engine fails only this run."""
        execution = self.runs.get(run_id, batch.now)
        if execution is None:
            return False
        execution.run.slice_is_over = batch.slice.engine_must_pause
        execution.run.held_roles = batch.held_roles
        try:
            action(execution)
            self.commands.execute_pending(batch, execution)
        except (LeadershipLost, Unavailable):
            raise
        except Exception as error:
            log.exception("the engine failed on a run", run_id=run_id)
            execution.abandon(Failure(code=Code.INTERNAL_ERROR, message=f"a fault in Rolemesh: {error!r}"))
            self.commands.execute_pending(batch, execution)
        return True

    def adopt(self, batch: Batch, execution: Execution) -> None:
        """Add a run that the engine has just created, such as a fork, to the run cache and to the batch."""
        self.runs.adopt(execution)
        self.commands.execute_pending(batch, execution)
