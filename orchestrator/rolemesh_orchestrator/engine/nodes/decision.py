"""A decision is a question for a person. It holds no worker while it waits, and it is decided once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rolemesh_orchestrator.engine.commands import AssignThread, PostEvent, StoreApproval
from rolemesh_orchestrator.engine.tree import Node
from rolemesh_protocol import ids, jsonvalue
from rolemesh_protocol.errors import Code, RolemeshError
from rolemesh_protocol.expressions import Template
from rolemesh_protocol.inbox.events import Decide, UserAsked
from rolemesh_protocol.messages.waits import Approval, Question
from rolemesh_protocol.runs import history
from rolemesh_protocol.runs.paths import PERSON, TRY
from rolemesh_protocol.runs.states import DecisionState, Status


@dataclass(frozen=True)
class HumanSpec:
    """The settings of a `human` step."""

    question: Template
    input: Template
    output_schema: dict[str, Any] | None
    expires: float | None

    def ask(self, node: Node[Any]) -> Question:
        scope = node.scope()
        text = self.question.render(scope)
        return Question(
            kind="step",
            question=jsonvalue.as_text(text),
            arguments=self.input.render(scope),
            output_schema=self.output_schema,
            expires_in=self.expires,
        )


def ask_to_take_over(node: Node[Any]) -> Question:
    """The question that a run ends in when it is handed over."""
    head = node.run.head
    question = f"Handed over: {head.handover}\nAnswer with the run's output, or reject to let it fail."
    return Question(kind="handover", question=question, arguments=node.run.values.get(head.input))


class Decision(Node[DecisionState]):
    """The node for one question. `ask` makes the question when the node starts."""

    def __init__(self, ask: Callable[[Node[Any]], Question] | None) -> None:
        super().__init__(DecisionState(kind="decision"))
        self.ask = ask

    @property
    def approval(self) -> Approval:
        return Approval.model_validate(self.run.values.get(self.state.approval))

    @property
    def approved(self) -> bool:
        return self.state.approval is not None and self.approval.status == "approved"

    def on_restored(self) -> None:
        if self.state.status is Status.WAITING:
            self.run.paths_by_id[self.approval.id] = self.path
            self.run.set_activity(self.path, waiting=True)

    def start(self) -> None:
        """Ask the question. Each start asks a new one, with an id of its own."""
        assert self.ask
        run, head = self.run, self.run.head
        self.begin(Status.WAITING)
        self.state.approval = None
        try:
            question = self.ask(self)
            jsonvalue.encode_payload(question.arguments)
            number = run.next_number()
        except RolemeshError as error:
            self.fail(error)
            return
        expires = run.now + question.expires_in if question.expires_in else None
        asker = self.parent.children[TRY] if self.parent and question.kind == "error" else self.parent
        approval = Approval(
            **dict(question),
            id=ids.approval_id(run.id, number),
            run_id=run.id,
            workflow=head.workflow,
            tenant=head.tenant,
            thread=head.thread,
            step=self.step if self.parent else None,
            role=getattr(asker and asker.state, "role", None),
            asked_at=run.now,
            expires_at=expires,
        )
        self._store(approval)
        self.on_restored()
        self.set_timer(head.deadline if self.path == PERSON else expires)
        run.mark_running()
        run.record(history.PersonAsked(self.path, approval.id, approval.kind, approval.tool))
        if approval.kind == "user":
            asked = UserAsked(run_id=ids.root_of(run.id), approval=approval.id, question=approval.question)
            run.commands.append(PostEvent(asked))

    def _store(self, approval: Approval) -> None:
        self.state.approval = self.run.values.put_record(jsonvalue.dumps(approval.model_dump()))
        self.run.commands.append(StoreApproval(approval))

    def _close(self, status: str, **decision: Any) -> Approval:
        approval = self.approval.model_copy(update={"status": status, "decided_at": self.run.now, **decision})
        self._store(approval)
        self.run.set_activity(self.path)
        del self.run.paths_by_id[approval.id]
        event = history.ApprovalClosed(self.path, status, approval.id, approval.by)
        if (new := approval.approved_arguments) is not None:
            old = approval.arguments
            event.changed = [name for name in old | new if name not in old or name not in new or old[name] != new[name]]
            event.input = self.run.values.put(new)
        self.run.record(event)
        return approval

    def decide(self, event: Decide) -> None:
        change = self.approval.change_to(event.arguments) if event.verdict == "approved" else None
        approval = self._close(
            event.verdict, by=event.by, note=event.note, answer=event.answer, approved_arguments=change
        )
        if approval.kind == "handover" and approval.thread and event.release:
            self.run.commands.append(AssignThread(self.run.head.thread_key, None))
        yes_or_no = (approval.output_schema or {}).get("type") == "boolean" and approval.kind == "step"
        if event.verdict == "rejected" and not yes_or_no:
            reason = f": {event.note}" if event.note else ""
            self.fail(RolemeshError(f"{event.by} rejected {approval.id}{reason}", code=Code.REJECTED))
            return
        output = event.answer if event.verdict == "answered" else event.verdict == "approved"
        try:
            self.succeed(self.run.values.put(output), self.run.values.put({"summary": event.note}))
        except RolemeshError as error:
            self.fail(error)

    def on_timer(self) -> None:
        approval = self._close("expired")
        code = Code.DEADLINE_EXCEEDED if self.path == PERSON else Code.EXPIRED
        self.fail(RolemeshError(f"nobody decided {approval.id} in time", code=code))

    def on_halt(self) -> None:
        self._close("cancelled")
        self.end(Status.CANCELLED)
