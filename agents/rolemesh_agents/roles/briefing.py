"""This module turns a task's briefing into text for a model: the blackboard, memory and a reviewer's findings."""

from typing import Any

from rolemesh_agents.calls.journal import Journal
from rolemesh_agents.models.delimit import as_data
from rolemesh_agents.roles.attempt import AttemptCalls
from rolemesh_agents.roles.team import Team
from rolemesh_protocol.jsonvalue import as_text

_NEW_BOARD = "The board now holds:"


async def background(calls: AttemptCalls) -> str:
    """The text that follows the input. A revision reuses the first draft's text, so that its conversation replays."""
    team = calls.team

    async def role_inputs() -> Any:
        return {role: await calls.delegates.input_schema(role) for role in team.briefing.roles}

    parts = [as_data("board", dict(team.board))] if team.board else []
    if not team.revision and calls.model_memory:
        parts += await calls.model_memory.prompt_parts(calls.task_input)
    if team.briefing.roles:
        schemas = (await calls.tracker.checkpoint("role inputs", None, role_inputs)).result
        parts.append(f"Each role's input must match its JSON Schema:\n{as_text(schemas)}")
    text = "\n\n".join(parts)
    recorded = _recorded_text(calls.journal, "background")
    if team.revision:
        return recorded
    if text != recorded:
        calls.journal.add_checkpoint("background", "background", text)
    return text


def review_message(journal: Journal, team: Team, number: int, answer: Any) -> str | None:
    """The reviewer's findings on the model's answer with this number, or None if it was not sent back."""
    briefing = team.briefing
    if number > len(briefing.feedback):
        return None
    is_latest = number == len(briefing.feedback)
    recorded = _recorded_text(journal, f"feedback:{number}")
    if recorded and not is_latest:
        return recorded
    findings = [finding.model_dump() for finding in briefing.feedback[number - 1].findings]
    parts = ["A reviewer found these faults. Mend them, and give your whole answer again.", as_data("review", findings)]
    if is_latest and briefing.draft != answer:
        parts += ["The reviewer saw this version:", as_data("draft", briefing.draft)]
    # A revision reads the blackboard again, and its writes count as based on that reading. So the model must see it.
    board = as_data("board", dict(team.board))
    if team.board and board not in _last_text_with_board(journal, number):
        parts += [_NEW_BOARD, board]
    text = "\n".join(parts)
    if text != recorded:
        journal.add_checkpoint(f"feedback:{number}", "feedback", text)
    return text


def _last_text_with_board(journal: Journal, before: int) -> str:
    reviews = (_recorded_text(journal, f"feedback:{number}") for number in reversed(range(1, before)))
    return next((text for text in reviews if _NEW_BOARD in text), _recorded_text(journal, "background"))


def _recorded_text(journal: Journal, key: str) -> str:
    entry = journal.find(key)
    return str(entry.result) if entry else ""
