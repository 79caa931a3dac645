"""This module loads a role whose handler is an existing Celery task."""

import inspect
import sys
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from rolemesh_agents.functions.loading import describe_error
from rolemesh_agents.functions.signature import Signature
from rolemesh_agents.functions.task_arguments import TaskInput
from rolemesh_agents.roles.context import Context
from rolemesh_agents.roles.handler import Handler, RoleFunction
from rolemesh_protocol.duration import format_duration
from rolemesh_protocol.errors import InvalidMesh
from rolemesh_protocol.mesh.model import Role


def is_celery_task(target: Any) -> bool:
    """A program that has not imported Celery has no task, so this never imports it."""
    celery = sys.modules.get("celery")
    return celery is not None and issubclass(target if inspect.isclass(target) else target.__class__, celery.Task)


class TaskRole(Handler):
    """A task role calls a Celery task in a thread, with the input as its arguments."""

    input: TaskInput

    def __init__(self, spec: Role, reference: str, folder: Path, target: Any, definition: Any) -> None:
        from rolemesh_agents.functions.celery_task import function_of, prepare_task

        try:
            self._task = prepare_task(target)
        except InvalidMesh:
            raise
        except Exception as error:  # noqa: BLE001 - the user's code
            raise InvalidMesh(f"it failed to start: {describe_error(error, folder)}") from None
        self._spec = spec
        super().__init__(reference, folder, function_of(self._task), definition)
        self.is_async = False  # Celery keeps a request for each thread.

    def _read_input(self, signature: Signature) -> TaskInput:
        return TaskInput.of_task(signature)

    @property
    def _retries_itself(self) -> bool:
        names = getattr(getattr(inspect.unwrap(self._target), "__code__", None), "co_names", ())
        return "retry" in names or bool(getattr(self._task, "autoretry_for", ()))

    async def build(self, resources: AsyncExitStack) -> RoleFunction:
        from rolemesh_agents.functions.celery_task import TaskAttempt

        # Celery retries only when a task asks for it. `retries` on a task that never asks can only mean its errors.
        retries_any_error = "retries" in self._spec.model_fields_set and not self._retries_itself

        def call(value: Any, ctx: Context) -> Any:
            self._enter(ctx)
            return self.input.call(TaskAttempt(self._task, ctx, retries_any_error=retries_any_error).run, value, ctx)

        return call

    def warnings(self) -> list[str]:
        """Name the task's options that have no effect on a role, with what replaces each."""
        from rolemesh_agents.functions.celery_task import has_own_receivers

        task, spec = self._task, self._spec
        found = []
        has_default_retries = "retries" not in spec.model_fields_set
        if (
            self._retries_itself
            and has_default_retries
            and (task.max_retries is None or task.max_retries > spec.retries)
        ):
            found.append(
                f"its task has max_retries={task.max_retries}, but the role stops after {spec.retries} retries. "
                f"Give the role `retries: {min(task.max_retries or 100, 100)}`"
            )
        for option in ("time_limit", "soft_time_limit"):
            if (seconds := getattr(task, option)) and "timeout" not in spec.model_fields_set:
                found.append(
                    f"its task's {option} has no effect. Give the role `timeout: {format_duration(seconds)}`, "
                    "and `isolation: process` if the task must be killed then"
                )
        if task.rate_limit and not spec.limit_uses:
            found.append(
                f"its task's rate_limit of {task.rate_limit} has no effect. "
                "Give the role `limits`, which hold across all workers"
            )
        if has_own_receivers(task):
            found.append("its task is the `sender` of a signal's receiver, which is not called. Leave out `sender`")
        if inspect.iscoroutinefunction(inspect.unwrap(self._target)):
            found.append("its task is `async def`, so it has no request, retries or handlers. Use a plain handler")
        return found
