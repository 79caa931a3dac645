"""In a `vote`, several roles get the same input, and one of their answers is chosen. A tie is a failure."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

from rolemesh_orchestrator.engine.patterns.base import (
    Pattern,
    PatternSpec,
    TaskRequest,
    comparable,
    expecting,
    is_empty,
)
from rolemesh_orchestrator.engine.tasks.spec import TaskSpec
from rolemesh_orchestrator.engine.tree import Node
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.errors import Code, ExpressionError, RolemeshError
from rolemesh_protocol.expressions import Template
from rolemesh_protocol.mesh.model import Arbiter, Vote
from rolemesh_protocol.messages.result import readable
from rolemesh_protocol.messages.teamwork import Choice
from rolemesh_protocol.runs import history

_DATES = ("date", "as_of", "published", "updated", "timestamp", "at")
_ARBITER = "arbiter"


@dataclass(frozen=True)
class _Ballot:
    task: Node[Any]
    role: str
    view: dict[str, Any]
    answer: str
    """A fingerprint that is the same for answers that agree."""
    weight: float

    def shown(self) -> dict[str, Any]:
        return {"role": self.role, **{name: self.view[name] for name in ("output", "confidence", "evidence")}}


def _time_of(value: Any) -> float:
    try:
        moment = datetime.fromisoformat(value) if isinstance(value, str) else datetime.fromtimestamp(value, UTC)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (TypeError, ValueError, OverflowError, OSError):
        return -math.inf


def _freshness(ballot: _Ballot) -> float:
    cited = (item for item in ballot.view["evidence"] if isinstance(item, dict))
    return max((_time_of(item[name]) for item in cited for name in _DATES if name in item), default=-math.inf)


class VotePattern(Pattern):
    """The node for a `vote`. It continues without a voter that fails, as long as it has its quorum."""

    def __init__(self, spec: PatternSpec, rule: Vote, key: Template, min_confidence: float | None) -> None:
        super().__init__("vote", spec)
        self._rule = rule
        self._key = key
        self._min_confidence = min_confidence

    def tolerates(self, key: str) -> bool:
        return key != _ARBITER

    def spec_for(self, key: str, role: str) -> TaskSpec:
        """Voters have no `min_confidence`, because an unsure answer is dropped and not asked for again."""
        return replace(super().spec_for(key, role), min_confidence=None)

    def decide(self) -> None:
        rule = self._rule
        requests = {f"vote{index + 1}": TaskRequest(role, self.input) for index, role in enumerate(rule.roles)}
        self.ask(requests)
        answers = [self._ballot(self.children[key]) for key in requests]
        ballots = [ballot for ballot in answers if isinstance(ballot, _Ballot)]
        dropped = [readable(reason) for reason in answers if isinstance(reason, str)]
        self.state.detail = self.run.values.put({"input": self.input, "answers": [each.shown() for each in ballots]})
        if len(ballots) < (quorum := rule.quorum or len(rule.roles) // 2 + 1):
            message = f"{len(ballots)} usable answers, and the quorum is {quorum}: {'; '.join(dropped)}"
            raise RolemeshError(message, code=Code.NO_QUORUM)
        chosen = self._choose(ballots)
        share = sum(each.weight for each in ballots if each.answer == chosen.answer) / sum(b.weight for b in ballots)
        dissent = [each.shown() for each in ballots if each.answer != chosen.answer]
        self.run.record(history.VoteEnded(self.path, chosen.role, [each["role"] for each in dissent], dropped))
        self.adopt(
            chosen.task, dissent=dissent, confidence=share if rule.by == "majority" else chosen.view["confidence"]
        )

    def _ballot(self, task: Node[Any]) -> _Ballot | str:
        """The task's ballot, or the reason why its answer does not count."""
        role = task.state.role
        view = task.view()
        if task.state.error:
            return f"{role} failed with {task.state.error.code}: {task.state.error.message:.200}"
        least = self._min_confidence or self._spec.role(role).min_confidence
        if least and (view["confidence"] or 0) < least:
            return f"{role} is less confident than {least:g}"
        try:
            answer = self._key.render({"output": view["output"]})
        except ExpressionError as error:
            return f"{role} gave no key: {error!s:.200}"
        if is_empty(answer):
            return f"{role} gave an empty answer"
        return _Ballot(task, role, view, jsonvalue.fingerprint(comparable(answer)), self._rule.weights.get(role, 1))

    def _choose(self, ballots: list[_Ballot]) -> _Ballot:
        by = self._rule.by
        support: defaultdict[str, float] = defaultdict(float)
        for ballot in ballots:
            support[ballot.answer] += ballot.weight
        if by == "priority":
            return ballots[0]
        if isinstance(by, Arbiter):
            return self._arbitrate(by.role, ballots) if len(support) > 1 else ballots[0]
        score = {
            "majority": lambda ballot: round(support[ballot.answer], 9),
            "confidence": lambda ballot: round((ballot.view["confidence"] or 0) * ballot.weight, 9),
            "freshness": _freshness,
        }[by]
        best = max(map(score, ballots))
        leaders = [ballot for ballot in ballots if score(ballot) == best]
        if len({ballot.answer for ballot in leaders}) > 1:
            raise RolemeshError(f"{', '.join(each.role for each in leaders)} are tied by {by}", code=Code.VOTE_TIED)
        return leaders[0]

    def _arbitrate(self, role: str, ballots: list[_Ballot]) -> _Ballot:
        briefing = expecting(Choice)
        briefing["expects"]["properties"]["index"]["enum"] = list(range(len(ballots)))
        candidates = [{"index": index, **ballot.shown()} for index, ballot in enumerate(ballots)]
        request = TaskRequest(role, {"input": self.input, "candidates": candidates}, briefing)
        index = self.read(self.ask_one(_ARBITER, request), Choice).index
        if not 0 <= index < len(ballots):
            raise self.unusable(self.children[_ARBITER], f"chose {index}, which is not a candidate")
        return ballots[index]
