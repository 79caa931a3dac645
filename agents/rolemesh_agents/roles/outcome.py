"""How an attempt ended, encoded for its answer. Recording a failure never fails."""

import asyncio
import traceback
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from rolemesh_agents.calls.measurements import Measurement
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.cache_keys import RunAttribute
from rolemesh_protocol.conversion.convert import to_json
from rolemesh_protocol.conversion.declared_type import DeclaredType
from rolemesh_protocol.errors import CallFailed, Code, InvalidInput, PermanentError, RetryableError
from rolemesh_protocol.messages.envelope import describe_errors
from rolemesh_protocol.messages.result import RESULT, AttemptError, Result, Usage
from rolemesh_protocol.messages.waits import Suspension

_LONGEST_AFTER = 7 * 86400
_OURS = str(Path(__file__).parent.parent)


@dataclass(frozen=True, slots=True)
class Outcome:
    payload: bytes
    usage: Usage | None = None
    error: AttemptError | None = None
    suspended: bool = False
    stragglers: Sequence[asyncio.Future[Any]] = ()
    """Tools that timed out and have yet to stop."""
    readings: Sequence[Measurement] = ()

    @property
    def msg_type(self) -> Literal["response", "error", "event"]:
        return "error" if self.error else "event" if self.suspended else "response"


def suspended(suspension: Suspension) -> Outcome:
    return Outcome(jsonvalue.dumps(suspension.model_dump()), suspended=True)


def failed(error: AttemptError) -> Outcome:
    return Outcome(error.model_dump_json(exclude_none=True).encode(), error.usage, error)


def succeeded(returned: Any, output: DeclaredType, effects: Any = None) -> Outcome:
    """Raises InvalidInput if the handler returned something else than it declares."""
    if effects and not isinstance(returned, Result):
        returned = Result(returned)
    if not isinstance(returned, Result):
        return Outcome(b'{"output":%b}' % output.dump(returned))
    try:
        result = RESULT.validate_python(vars(replace(returned, output=None, effects=effects)))
    except ValidationError as error:
        raise InvalidInput(describe_errors(error)) from None
    notes = to_json(None, {name: value for name, value in vars(result).items() if name not in ("output", "reads")})
    return Outcome(b'{"output":%b,%b' % (output.dump(returned.output), notes[1:]), result.usage)


def with_reads(ended: Outcome, reads: Collection[RunAttribute]) -> Outcome:
    """Add to a result what its task has read of the run."""
    if ended.msg_type != "response":
        return ended
    payload = b'%b,"reads":%b}' % (ended.payload[:-1], jsonvalue.dumps(sorted(reads)) if reads else b"[]")
    return Outcome(payload, ended.usage, stragglers=ended.stragglers, readings=ended.readings)


def _single(error: BaseException) -> BaseException:
    """A task group wraps what its tasks raise. If all of that is failed calls, the first one stands for them."""
    while isinstance(error, BaseExceptionGroup) and (len(error.exceptions) == 1 or not error.split(CallFailed)[1]):
        error = error.exceptions[0]
    return error


def call_behind(error: BaseException | None) -> CallFailed | None:
    """The failed call that this exception is, or was raised from."""
    for _ in range(10):
        if error is None or isinstance(error := _single(error), CallFailed):
            return error
        error = error.__cause__ or error.__context__
    return None


def raised(error: BaseException, scrub: Callable[[str], str]) -> AttemptError:
    """What a handler's exception means."""
    cause = _single(error)
    if isinstance(cause, CallFailed):
        return AttemptError(
            code=str(cause.code),
            message=scrub(str(cause)),
            retryable=cause.retryable,
            after=cause.after,
            traceback=cause.traceback,
        )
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
