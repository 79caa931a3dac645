"""A run whose input answered another run's question runs no steps. It follows that run, and ends as that run does.

So every message of a thread is a stored run with an id of its own, whether it starts new work or answers a question.
"""

from rolemesh_orchestrator.engine.commands import PostEvent
from rolemesh_orchestrator.engine.tree import RunState
from rolemesh_protocol.inbox.events import UserAsked
from rolemesh_protocol.runs import history
from rolemesh_protocol.runs.paths import ROOT
from rolemesh_protocol.runs.records import Parent


def add(run: RunState, answering_run: str, approval: str) -> None:
    run.head.answering_runs += (answering_run,)
    run.record(history.UserAnswered(approval, answering_run))


def tell_of_question(run: RunState, event: UserAsked) -> None:
    """Only the latest answering run is told of questions and waits, so that the work for an event stays bounded."""
    for latest in run.head.answering_runs[-1:]:
        run.commands.append(PostEvent(event.model_copy(update={"run_id": latest})))


def tell_of_status(run: RunState) -> None:
    for latest in run.head.answering_runs[-1:]:
        run.report_waiting(Parent(run_id=latest, path=ROOT))


def tell_of_end(run: RunState) -> None:
    for answering_run in run.head.answering_runs:
        run.report_end(Parent(run_id=answering_run, path=ROOT))
    run.head.answering_runs = ()
