"""In a `debate`, roles argue for a bounded number of rounds, and then a judge always decides."""

from typing import Any

from rolemesh_orchestrator.engine.patterns.base import (
    Pattern,
    PatternSpec,
    TaskRequest,
    comparable,
    expecting,
    is_empty,
)
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.mesh.model import Debate
from rolemesh_protocol.messages.teamwork import Argument, Judgement
from rolemesh_protocol.runs import history
from rolemesh_protocol.runs.states import Halt

_JUDGE = "judge"
_ARGUMENT = expecting(Argument, insists=False)
_JUDGEMENT = expecting(Judgement)


def _position(said: Any) -> str:
    return jsonvalue.fingerprint(comparable(said.get("position", said) if isinstance(said, dict) else said))


class DebatePattern(Pattern):
    """The node for a `debate`. It continues without a debater that fails, but not without the judge."""

    def __init__(self, spec: PatternSpec, rule: Debate) -> None:
        super().__init__("debate", spec)
        self._rule = rule

    def tolerates(self, key: str) -> bool:
        return key != _JUDGE

    def start(self) -> None:
        if _JUDGE not in self.children or self.state.stalemate:
            self.state.time_up = False
            self.set_timer(self.run.now + self._rule.time)
        super().start()

    def on_timer(self) -> None:
        if _JUDGE not in self.children and not self.state.halt:
            self.state.time_up = True
            for child in self.children.values():
                child.halt(Halt.ABORT)

    def decide(self) -> None:
        rule = self._rule
        late = self.state.time_up
        transcript: list[dict[str, Any]] = []
        ended = "time" if late else "rounds"
        for round in range(1, rule.rounds + 1):
            given = {"input": self.input, "round": round, "transcript": list(transcript)}
            requests = {
                f"round{round}_{seat + 1}": TaskRequest(role, given, _ARGUMENT) for seat, role in enumerate(rule.roles)
            }
            spoken = ((task.state.role, self.output_of(task)) for task in self.ask(requests, late=late).values())
            said = [{"round": round, "role": role, "said": words} for role, words in spoken if not is_empty(words)]
            transcript += said
            if len(said) == len(requests) and len({_position(each["said"]) for each in said}) == 1:
                ended = "agreement"
                break
            if not said:
                ended = "time" if late else "silence"
                break
        request = TaskRequest(rule.judge, {"input": self.input, "transcript": transcript, "ended": ended}, _JUDGEMENT)
        judgement = self.read(self.ask_one(_JUDGE, request), Judgement)
        self.run.record(history.DebateEnded(self.path, ended, len(transcript)))
        if not transcript:
            self.run.warn(f"step {self.step}: no debater spoke, so the judge decided alone")
        notes = judgement.model_dump(include={"confidence"}, exclude_none=True)
        self.adopt(self.children[_JUDGE], self.run.values.put(judgement.model_dump()), **notes)
