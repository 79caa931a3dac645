"""How an attempt ended, encoded for its answer. Recording a failure never fails."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from rolemesh_agents.attempt.shapes import to_json
from rolemesh_protocol.errors import Code, InvalidInput, PermanentError, RetryableError
from rolemesh_protocol.messages.envelope import explain
from rolemesh_protocol.messages.result import RESULT, AttemptError, Result, Usage

_LONGEST_AFTER = 7 * 86400
_OURS = str(Path(__file__).parent)


@dataclass(frozen=True, slots=True)
class Outcome:
    payload: bytes
    usage: Usage | None = None
    error: AttemptError | None = None


def failed(error: AttemptError) -> Outcome:
    return Outcome(error.model_dump_json(exclude_none=True).encode(), error.usage, error)


def succeeded(returned: Any, output: TypeAdapter[Any] | None) -> Outcome:
    """Raises InvalidInput if the handler returned something else than it declares."""
    if not isinstance(returned, Result):
        return Outcome(b'{"output":%b}' % to_json(output, returned))
    try:
        result = RESULT.validate_python(vars(replace(returned, output=None)))
    except ValidationError as error:
        raise InvalidInput(explain(error)) from None
    notes = to_json(None, {name: value for name, value in vars(result).items() if name != "output"})
    return Outcome(b'{"output":%b,%b' % (to_json(output, returned.output), notes[1:]), result.usage)


def raised(error: BaseException, scrub: Callable[[str], str]) -> AttemptError:
    """What a handler's exception means."""
    cause = error
    while isinstance(cause, BaseExceptionGroup) and len(cause.exceptions) == 1:
        cause = cause.exceptions[0]
    said = _guarded(lambda: str(cause), "(its text cannot be printed)")
    name = type(cause).__name__
    if not (said and type(cause) in (PermanentError, RetryableError)):
        said = f"{name}: {said}" if said else name
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith(_OURS):
        frames = frames.tb_next
    trace = _guarded(lambda: "".join(traceback.format_exception(type(error), error, frames)), said)
    return AttemptError(
        code=Code.HANDLER_ERROR,
        message=scrub(said),
        retryable=not isinstance(cause, PermanentError),
        after=_after(cause),
        traceback=scrub(trace),
    )


def _guarded(text: Callable[[], str], otherwise: str) -> str:
    try:
        return text()
    except BaseException:  # noqa: BLE001 - an exception's own methods are the user's code
        return otherwise


def _after(error: BaseException) -> float | None:
    """A Retry-After header may be passed as it came. One that is no number of seconds means the usual backoff."""
    try:
        seconds = float(getattr(error, "after", "")) if isinstance(error, RetryableError) else -1
    except (TypeError, ValueError, OverflowError):
        return None
    return min(seconds, _LONGEST_AFTER) if seconds >= 0 else None
