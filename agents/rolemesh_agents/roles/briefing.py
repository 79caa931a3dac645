"""Put what a task was told besides its input into words for its model."""

from typing import Any

from rolemesh_agents.models.delimit import as_data, as_text
from rolemesh_agents.roles.attempt import Calls

_NEW_BOARD = "The board now holds:"


async def background(calls: Calls) -> str:
    """What follows the input. A revision keeps that of the first draft, so that its conversation replays."""
    session, team = calls.session, calls.session.team

    async def role_inputs() -> Any:
        return {role: await calls.kit.delegate_schema(session, role) for role in team.briefing.roles}

    parts = [as_data("board", dict(team.board))] if team.board else []
    if calls.kit.role.memory and not team.revision:
        from rolemesh_agents.conversation.memory import remembered

        parts += await remembered(calls)
    if team.briefing.roles:
        schemas = (await session.checkpoint("role inputs", None, role_inputs)).result
        parts.append(f"Each role's input must match its JSON Schema:\n{as_text(schemas)}")
    text, entry = "\n\n".join(parts), session.journal.find("background")
    if team.revision:
        return entry.result if entry else ""
    if text != (entry.result if entry else ""):
        session.journal.add("background", "checkpoint", "background", done=True, result=text)
    return text


def follow_up(calls: Calls, number: int, answer: Any) -> str | None:
    """The reviewer's findings on the model's answer of this number, if it was sent back."""
    journal, briefing = calls.session.journal, calls.session.team.briefing
    if number > len(briefing.feedback):
        return None
    latest, entry = number == len(briefing.feedback), journal.find(f"feedback:{number}")
    if entry and not latest:
        return str(entry.result)
    findings = [finding.model_dump() for finding in briefing.feedback[number - 1].findings]
    parts = ["A reviewer found these faults. Mend them, and give your whole answer again.", as_data("review", findings)]
    if latest and briefing.draft != answer:
        parts += ["The reviewer saw this version:", as_data("draft", briefing.draft)]
    text = "\n".join([*parts, *_board_news(calls, number)])
    if not entry or entry.result != text:
        journal.add(f"feedback:{number}", "checkpoint", "feedback", done=True, result=text)
    return text


def _board_news(calls: Calls, number: int) -> list[str]:
    """A revision reads the board anew, and its writes count as made on that reading. So the model must see it."""
    journal, board = calls.session.journal, calls.session.team.board
    keys = ["background", *(f"feedback:{earlier}" for earlier in range(1, number))]
    first, *later = (str(entry.result) if (entry := journal.find(key)) else "" for key in keys)
    told = next((text for text in reversed(later) if _NEW_BOARD in text), first)
    now = as_data("board", dict(board))
    return [_NEW_BOARD, now] if board and now not in told else []
