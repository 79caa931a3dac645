"""In a `review`, a reviewer finds faults and the author revises. The output is never the reviewer's own text."""

import re
from collections import Counter
from dataclasses import replace
from itertools import count, pairwise
from typing import Any

from rolemesh_orchestrator.engine.patterns.base import Pattern, PatternSpec, TaskRequest, expecting
from rolemesh_orchestrator.engine.tasks.spec import TaskSpec
from rolemesh_orchestrator.engine.tree import Node
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.errors import Code, RolemeshError
from rolemesh_protocol.mesh.model import ReviewRule
from rolemesh_protocol.messages.result import readable
from rolemesh_protocol.messages.teamwork import Finding, Review
from rolemesh_protocol.runs import history

_BARELY_CHANGED = 0.97
_EXPECTS = expecting(Review)
_SET_ASIDE = "(The reviewer wrote a replacement, which was set aside. Mend this in your own words.)"


def _text(value: Any) -> str:
    if isinstance(value, dict | list):
        return " ".join(map(_text, value.values() if isinstance(value, dict) else value))
    return jsonvalue.as_text(value)


def _pairs(text: str) -> Counter[tuple[str, str]]:
    return Counter(pairwise(["", *re.findall(r"[a-z0-9]+|\S", text[:200_000].casefold()), ""]))


def similarity(one: str, other: str) -> float:
    """The share of word pairs that two texts have in common. Chinese is taken a character at a time."""
    first, second = _pairs(one), _pairs(other)
    return 2 * (first & second).total() / (first.total() + second.total())


def is_rewrite(suggestion: str, draft: str) -> bool:
    """Whether a suggestion could replace the draft: it is about as long, and much like it or too long for advice."""
    size, whole = (len(text.encode(errors="replace")) for text in (suggestion, draft))
    return size >= 0.6 * whole and (size >= 300 or (size >= 30 and similarity(suggestion, draft) >= 0.5))


class ReviewPattern(Pattern):
    """The node for a `review`. Its children are drafts, reviews and edits, each with its round in its key."""

    def __init__(self, spec: PatternSpec, author: TaskSpec, rule: ReviewRule) -> None:
        super().__init__("review", spec)
        self._author = author
        self._rule = rule

    def spec_for(self, key: str, role: str) -> TaskSpec:
        if not key.startswith("draft"):
            return super().spec_for(key, role)
        return self._author if key == "draft1" else replace(self._author.of_role(role), cache=None, keep_stale=False)

    def undo_targets(self) -> list[Node[Any]]:
        """The last draft that succeeded. Drafts share their writes, so they are undone once, whatever the verdict."""
        drafts = [task for key, task in self.children.items() if key.startswith("draft")]
        done = [task for task in drafts if task.succeeded]
        return sorted(done, key=lambda task: task.state.order)[-1:]

    def after_stalemate(self) -> None:
        self.state.rounds_before = sum(key.startswith("review") for key in self.children)

    def decide(self) -> None:
        rule = self._rule
        before = self.state.rounds_before
        draft = authored = self.ask_one("draft1", TaskRequest(self._author.role, self.input))
        feedback: list[dict[str, Any]] = []
        earlier: list[dict[str, Any]] = []
        converged = False
        for round in count(1):
            given = self.run.values.get(authored.state.input)  # A redrive may have corrected it.
            about = {"input": given, "output": self.output_of(draft)}
            request = TaskRequest(rule.role, about | {"round": round, "earlier_findings": earlier}, _EXPECTS)
            review = self.read(self.ask_one(f"review{round}", request), Review)
            findings, rewritten = self._without_rewrites(review, draft)
            serious = [finding for finding in findings if finding.severity != "minor"]
            passed = review.verdict == "pass" and not serious
            is_last = passed or converged or review.verdict == "reject" or round >= before + rule.max_rounds
            is_new = round > before  # The rounds before a person asked for more cannot end the review again.
            if is_new and is_last:
                return self._conclude(draft, review, findings, round)
            earlier = [finding.model_dump() for finding in findings]
            if rewritten and rule.editor:
                revised = self.ask_one(
                    f"edit{round + 1}", TaskRequest(rule.editor, about | review.model_dump(include={"findings"}))
                )
            else:
                feedback.append({"findings": earlier, "edited": draft.key.startswith("edit")})
                briefing = {"feedback": list(feedback), "draft": about["output"]}
                request = TaskRequest(authored.state.role, given, briefing, continues=authored)
                revised = authored = self.ask_one(f"draft{round + 1}", request)
            # A small change may be the very one that was asked for, so it is reviewed once more.
            converged = is_new and similarity(_text(about["output"]), _text(self.output_of(revised))) >= _BARELY_CHANGED
            if revised.state.output == draft.state.output and is_new:
                return self._conclude(revised, review, findings, round)
            draft = revised
        return None

    def _without_rewrites(self, review: Review, draft: Node[Any]) -> tuple[list[Finding], bool]:
        """The findings with any rewrite of the draft left out, and whether there was one."""
        text = _text(self.output_of(draft))
        findings = [
            finding.model_copy(update={"suggestion": _SET_ASIDE}) if is_rewrite(finding.suggestion, text) else finding
            for finding in review.findings
        ]
        return findings, findings != review.findings

    def _conclude(self, draft: Node[Any], review: Review, findings: list[Finding], rounds: int) -> None:
        serious = [finding for finding in findings if finding.severity != "minor"]
        left = [finding.model_dump() for finding in findings]
        refused = bool(serious) or review.verdict == "reject" or (review.verdict == "revise" and not findings)
        revisions = sum(key.startswith(("draft", "edit")) for key in self.children) - 1
        self.run.record(history.ReviewEnded(self.path, self._author.role, rounds, revisions, passed=not refused))
        if refused:
            self.state.detail = self.run.values.put(
                {"input": self.input, "output": self.output_of(draft), "findings": left}
            )
            faults = "; ".join(f"{each.location}: {each.kind}: {each.suggestion}" for each in serious or findings)
            message = f"{self._rule.role} said {review.verdict} in round {rounds}: {faults or 'it gave no findings'}"
            raise RolemeshError(message, code=Code.REVIEW_FAILED)
        if review.verdict != "pass":
            self.run.warn(readable(f"step {self.step}: the review ended with {len(findings)} minor findings left"))
        self.adopt(draft, findings=left)
