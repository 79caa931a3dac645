"""This module makes the ids of runs, tasks, offers and trace spans. An id starts with the id of its owner.

ticket-42          a run
ticket-42~3        a child run of it
ticket-42.7        a task
ticket-42.7.2      the second offer of that task: the msg_id of its request
ticket-42.q8       a question for a person
"""

import hashlib
import os
import re

from rolemesh_protocol.errors import InvalidInput

MAX_ID_CHARS = 200

_TRACEPARENT = re.compile(r"(?!ff)([0-9a-f]{2})-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})(-.*)?")


def new_id() -> str:
    return os.urandom(8).hex()


def check_run_id(run_id: str) -> str:
    is_text = isinstance(run_id, str) and 0 < len(run_id) <= MAX_ID_CHARS and run_id.isprintable()
    if not is_text or " " in run_id or "~" in run_id:
        raise InvalidInput(
            f"{run_id!r:.80} cannot be a run id. Use text of 1 to {MAX_ID_CHARS} characters with no space or ~"
        )
    return run_id


def child_id(run_id: str, number: int) -> str:
    return f"{run_id}~{number}"


def task_id(run_id: str, number: int) -> str:
    return f"{run_id}.{number}"


def offer_id(task: str, number: int) -> str:
    return f"{task}.{number}"


def approval_id(run_id: str, number: int) -> str:
    return f"{run_id}.q{number}"


def task_of(offer: str) -> str:
    return offer.rpartition(".")[0]


def run_of(task: str) -> str:
    return task.rpartition(".")[0]


def parent_of(run_id: str) -> str:
    return run_id.rpartition("~")[0]


def root_of(run_id: str) -> str:
    return run_id.partition("~")[0]


def new_traceparent(*callers: object) -> str:
    """Make the traceparent of a new run, which continues the trace of the first valid traceparent in `callers`.

    The caller's span id is kept as a fifth field. The run's own span id is always new, because it seeds the run's
    idempotency keys and a caller may send the same header many times.
    """
    for caller in callers:
        found = _TRACEPARENT.fullmatch(caller.strip()) if isinstance(caller, str) else None
        if found and not (found[1] == "00" and found[5]):
            return f"00-{found[2]}-{new_id()}-0{int(found[4], 16) & 1}-{found[3]}"
    return f"00-{os.urandom(16).hex()}-{new_id()}-01"


def caller_of(traceparent: str) -> str | None:
    """Return the traceparent of the caller whose trace the run continues, if there was one."""
    return f"00-{trace_of(traceparent)}-{traceparent[56:]}-{traceparent[53:55]}" if traceparent[56:] else None


def is_sampled(traceparent: str) -> bool:
    return traceparent[53:55] == "01"


def span_for(traceparent: str, name: str, sampled: bool) -> str:
    """Return the W3C traceparent of the run's span with this name. Every process derives the same one."""
    span = hashlib.blake2b(f"{traceparent[:52]} {name}".encode(), digest_size=8).hexdigest()
    return f"00-{trace_of(traceparent)}-{span}-0{sampled:d}"


def inner_span(run_span: str, name: str) -> str:
    """Derive the traceparent of an offer's or a question's span from the run's span, which is all a worker knows."""
    return span_for(run_span, name, is_sampled(run_span))


def trace_of(traceparent: str) -> str:
    return traceparent[3:35]
