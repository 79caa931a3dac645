"""This module turns an exception from a user's function into the error that is stored, without ever raising."""

import traceback
from collections.abc import Callable
from pathlib import Path

from rolemesh_protocol.errors import CallFailed, Code, PermanentError, RetryableError
from rolemesh_protocol.messages.result import AttemptError

_LONGEST_RETRY_AFTER = 7 * 86400
_PACKAGE_FOLDER = str(Path(__file__).parent.parent)


def to_attempt_error(error: BaseException, scrub: Callable[[str], str]) -> AttemptError:
    cause = _unwrapped(error)
    if isinstance(cause, CallFailed):
        return AttemptError(
            code=str(cause.code),
            message=scrub(str(cause)),
            retryable=cause.retryable,
            after=cause.after,
            traceback=cause.traceback,
        )
    message = _text_or(lambda: str(cause), "(its text cannot be printed)")
    name = type(cause).__name__
    if not (message and type(cause) in (PermanentError, RetryableError)):
        message = f"{name}: {message}" if message else name
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith(_PACKAGE_FOLDER):
        frames = frames.tb_next
    trace = _text_or(lambda: "".join(traceback.format_exception(type(error), error, frames)), message)
    return AttemptError(
        code=Code.HANDLER_ERROR,
        message=scrub(message),
        retryable=not isinstance(cause, PermanentError),
        after=_retry_after(cause) if isinstance(cause, RetryableError) else None,
        traceback=scrub(trace),
    )


def failed_call_behind(error: BaseException | None) -> CallFailed | None:
    """The failed call that this exception is, or was raised from."""
    for _ in range(10):
        if error is None or isinstance(error := _unwrapped(error), CallFailed):
            return error
        error = error.__cause__ or error.__context__
    return None


def _unwrapped(error: BaseException) -> BaseException:
    """A task group wraps what its tasks raise. If all of that is failed calls, the first one stands for them."""
    while isinstance(error, BaseExceptionGroup) and (len(error.exceptions) == 1 or not error.split(CallFailed)[1]):
        error = error.exceptions[0]
    return error


def _text_or(text: Callable[[], str], otherwise: str) -> str:
    try:
        return text()
    except BaseException:  # noqa: BLE001 - an exception's own methods are the user's code
        return otherwise


def _retry_after(error: RetryableError) -> float | None:
    """`after` may be a raw Retry-After header. If it is not a number of seconds, the usual backoff applies."""
    try:
        seconds = float(getattr(error, "after", ""))
    except (TypeError, ValueError, OverflowError):
        return None
    return min(seconds, _LONGEST_RETRY_AFTER) if seconds >= 0 else None
