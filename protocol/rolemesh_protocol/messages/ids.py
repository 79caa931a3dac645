"""How runs, tasks and offers are named. Each name holds the name of what it belongs to.

ticket-42          a run
ticket-42~3        a child run of it
ticket-42.7        a task
ticket-42.7.2      the second offer of that task: the msg_id of its request
ticket-42.q8       a question for a person
"""

import os

from rolemesh_protocol.errors import InvalidInput

MAX_ID_CHARS = 200


def new_id() -> str:
    return os.urandom(8).hex()


def check_run_id(run_id: object) -> str:
    if not (isinstance(run_id, str) and 0 < len(run_id) <= MAX_ID_CHARS and run_id.isprintable()) or (
        {" ", "~"} & set(run_id)
    ):
        raise InvalidInput(
            f"{run_id!r:.80} cannot be a run id. Use text of 1 to {MAX_ID_CHARS} characters with no space or ~"
        )
    return run_id


def child_id(run_id: str, number: int) -> str:
    return f"{run_id}~{number}"


def task_id(run_id: str, number: int) -> str:
    return f"{run_id}.{number}"


def offer_id(task: str, turn: int) -> str:
    return f"{task}.{turn}"


def approval_id(run_id: str, number: int) -> str:
    return f"{run_id}.q{number}"


def task_of(offer: str) -> str:
    return offer.rpartition(".")[0]


def run_of(task: str) -> str:
    return task.rpartition(".")[0]


def root_of(run_id: str) -> str:
    return run_id.partition("~")[0]


def new_traceparent() -> str:
    """A W3C traceparent that starts a trace."""
    return f"00-{os.urandom(16).hex()}-{new_id()}-01"


def trace_of(traceparent: str) -> str:
    return traceparent[3:35]
