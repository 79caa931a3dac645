"""This module calls a user's Celery task as one attempt, and keeps the task away from its app's broker and backend.

The worker sends Celery's signals for every attempt, so this module calls the task without Celery's tracer.
"""

import inspect
import socket
import uuid
from datetime import UTC, datetime
from typing import Any
from weakref import WeakValueDictionary

import structlog
from billiard.einfo import ExceptionInfo
from celery import Signature, Task, signals, states
from celery.app import pop_current_task, push_current_task
from celery.exceptions import Ignore, MaxRetriesExceededError, Reject, Retry
from celery.utils.time import maybe_iso8601, maybe_make_aware

from rolemesh_agents.functions.context import BaseContext, envelope_of
from rolemesh_agents.functions.errors import to_attempt_error
from rolemesh_protocol.errors import CallFailed, InvalidMesh, PermanentError, RetryableError

log = structlog.get_logger()

_running: WeakValueDictionary[str, "TaskAttempt"] = WeakValueDictionary()
"""The attempts in this process, by their `request.id`."""


class _RoleMethods(Task):
    """This class replaces the methods of Task that would reach the broker or the backend during an attempt.

    It comes after the user's classes in the method order, so their overrides still run. Outside an attempt, the task
    behaves as before. An eager request would need no subclass, but it loses `retry(throw=False)` and uses the backend.
    """

    def signature_from_request(self, request: Any = None, *args: Any, **kwargs: Any) -> Any:
        signature = super().signature_from_request(request, *args, **kwargs)
        attempt = _attempt_of(request or self.request)
        return _RecordedRetry(signature, attempt) if attempt else signature

    def update_state(self, task_id: Any = None, state: Any = None, meta: Any = None, **kwargs: Any) -> None:
        target = task_id or self.request.id
        if target is None or target in _running:  # A thread that the task has started has no request, and so no id.
            log.info("celery task state", state=state, meta=meta)
        else:
            super().update_state(task_id, state, meta, **kwargs)

    def send_event(self, type_: str, retry: bool = True, retry_policy: Any = None, **fields: Any) -> Any:
        if _attempt_of(self.request):
            return log.info("celery task event", type=type_, fields=fields)
        return super().send_event(type_, retry, retry_policy, **fields)

    def replace(self, sig: Any) -> Any:
        if _attempt_of(self.request):
            raise PermanentError("a role cannot call self.replace(). Make the other task a step, or use ctx.delegate")
        return super().replace(sig)


def _attempt_of(request: Any) -> "TaskAttempt | None":
    attempt: TaskAttempt | None = request.get("rolemesh_attempt")
    return attempt


class _RecordedRetry(Signature):
    """`Task.retry` sends this signature, which tells the attempt instead of the broker."""

    def __init__(self, signature: Any, attempt: "TaskAttempt") -> None:
        super().__init__(signature, app=signature.app)
        self._attempt = attempt
        attempt.retries_any_error = False  # If `retry` does not send this, the task is past its `max_retries`.

    def apply_async(self, *_: Any, **__: Any) -> None:
        self._attempt.retry = self


def prepare_task(target: Any) -> Any:
    """Return the registered task for a Task class, an instance or a decorator's proxy. Raises InvalidMesh."""
    app = target.app
    task = app.tasks.get(target.name)
    is_proxy = not inspect.isclass(target) and not issubclass(type(target), Task)
    is_registered = task is target or type(task) is target or type(task).__bases__ == (target, _RoleMethods)
    if not (is_proxy or is_registered):
        task = app.register_task(target)
    own = type(task)
    if own.run is Task.run and own.__call__ is Task.__call__:
        raise InvalidMesh("it is a Celery Task with no `run` method")
    if not issubclass(own, _RoleMethods):
        # The task must stay the same object, because its module and Celery's `autoretry_for` wrapper refer to it.
        task.__class__ = type(own.__name__, (own, _RoleMethods), {"__module__": own.__module__, "__doc__": own.__doc__})
    return task


def function_of(task: Any) -> Any:
    """Return the method that declares the task's arguments. A class may have `__call__` in place of `run`."""
    return task.__call__ if type(task).run is Task.run else task.run


def has_own_receivers(task: Any) -> bool:
    """Whether a signal has receivers only for this task. They hear nothing, because the worker is the sender."""
    sent = (signals.task_prerun, signals.task_postrun, signals.task_success, signals.task_failure, signals.task_retry)
    return any(signal.has_listeners(task) and not signal.has_listeners(Task) for signal in sent)


class TaskAttempt:
    """This is one call of a task, with its request and its handlers, such as `on_success`."""

    def __init__(self, task: Any, ctx: BaseContext, *, retries_any_error: bool) -> None:
        self._task = task
        self._envelope = envelope_of(ctx)
        self.retries_any_error = retries_any_error
        self._id = _as_uuid(ctx.idempotency_key)
        _running[self._id] = self
        self.retry: Any = None
        """The signature that `self.retry()` would have sent. It counts even if the task goes on afterwards."""

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the task in this thread. Celery keeps requests for each thread, so attempts do not see each other's."""
        task, envelope = self._task, self._envelope
        self._args = args
        self._kwargs = kwargs
        task.app.set_current()  # Without this, a shared task that is sent from here would go to Celery's default app.
        push_current_task(task)
        task.push_request(
            id=self._id,
            task=task.name,
            root_id=_as_uuid(envelope.run_id),
            args=args,
            kwargs=kwargs,
            retries=envelope.retries or 0,
            hostname=f"{envelope.receiver}@{socket.gethostname()}",
            called_directly=False,
            headers={},
            delivery_info={},
            timelimit=(envelope.timeout, None),
            rolemesh_attempt=self,
        )
        try:
            return self._call()
        finally:
            task.pop_request()
            pop_current_task()

    def _call(self) -> Any:
        try:
            self._task.before_start(self._id, self._args, self._kwargs)
            returned = self._task(*self._args, **self._kwargs)
            if isinstance(returned, Retry):
                raise returned
            if self.retry is not None:
                raise Retry
        except Exception as error:
            failure = self._failure(error)
            self._notify_of_failure(error, failure)
            if failure is error:
                raise
            raise failure from error
        if not inspect.isawaitable(returned):
            self._notify(self._task.on_success, returned)
            self._notify_of_end(states.SUCCESS, returned)
        return returned

    def _failure(self, error: Exception) -> Exception:
        """Return the exception that says whether the orchestrator is to retry."""
        if self.retry is not None or isinstance(error, Retry):
            return self._retry_failure(error)
        if isinstance(error, Reject):
            return (RetryableError if error.requeue else PermanentError)(f"the task raised Reject: {error.reason}")
        if isinstance(error, Ignore):
            return PermanentError("the task raised Ignore, so it has no output. `on_error: continue` lets a run go on")
        if isinstance(error, MaxRetriesExceededError):  # Celery's own message quotes the arguments.
            return PermanentError("MaxRetriesExceededError: the task asked for more retries than its max_retries")
        if self.retries_any_error or isinstance(error, CallFailed | PermanentError | RetryableError):
            return error
        return PermanentError(_describe(error))

    def _retry_failure(self, error: Exception) -> Exception:
        if self.retry is None:
            when = getattr(error, "when", None)
        elif self._bind(self.retry.args, self.retry.kwargs) != self._bind(self._args, self._kwargs):
            return PermanentError("self.retry() was given other arguments, but every attempt gets the same input")
        else:
            countdown = self.retry.options.get("countdown")
            when = countdown or self.retry.options.get("eta") or countdown  # A countdown of 0 gives way to an eta.
        if isinstance(when, datetime | str):
            when = (maybe_make_aware(maybe_iso8601(when)) - datetime.now(UTC)).total_seconds()
        cause = error.exc if isinstance(error, Retry) else None
        message = _describe(cause) if cause else "the task called self.retry()"
        return RetryableError(message, after=None if when is None else max(when, 0))

    def _bind(self, args: Any, kwargs: Any) -> dict[str, Any] | None:
        """The same arguments may be given by position or by name."""
        try:
            bound = inspect.signature(function_of(self._task)).bind(*args, **kwargs)
        except TypeError:
            return None
        bound.apply_defaults()
        return bound.arguments

    def _notify_of_failure(self, error: Exception, failure: Exception) -> None:
        """A task that has used up the role's retries has failed, even if it asked for another."""
        is_retryable = to_attempt_error(failure, str).retryable
        cause = error.exc if isinstance(error, Retry) else error
        if is_retryable and not self._envelope.last_attempt:
            if not isinstance(error, Reject):
                self._notify(self._task.on_retry, cause, ExceptionInfo())
        elif self.retry is not None or not isinstance(error, Ignore | Reject):
            self._notify(self._task.on_failure, cause or failure, ExceptionInfo())
            self._notify_of_end(states.FAILURE, cause or failure)

    def _notify_of_end(self, state: str, value: Any) -> None:
        self._notify(lambda *rest: self._task.after_return(state, *rest), value, None)

    def _notify(self, handler: Any, value: Any, *more: Any) -> None:
        """The task has already done its work, so a handler's exception does not change the outcome."""
        try:
            handler(value, self._id, self._args, self._kwargs, *more)
        except Exception:
            log.exception("a handler of the Celery task failed")


def _as_uuid(key: str) -> str:
    """Tasks use their ids in file names and UUID columns."""
    return str(uuid.uuid5(uuid.NAMESPACE_OID, key))


def _describe(error: BaseException) -> str:
    return to_attempt_error(error, str).message
