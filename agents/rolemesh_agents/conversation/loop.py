"""Ask a model until it gives a valid answer, running the tools that it calls on the way.

Every turn is journalled, so after a crash or a wait the loop runs again from the top and pays for nothing twice.
The turns that led to a write are replayed even if the prompt has changed since, and later turns use the new prompt.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from rolemesh_agents.calls.measurements import Measurement
from rolemesh_agents.calls.tracker import CallTracker, blaming
from rolemesh_agents.conversation.attachments import user_message
from rolemesh_agents.conversation.recorded import RecordedConversations, first_identity, next_identity
from rolemesh_agents.models import delimit
from rolemesh_agents.models.chat import Chat, ChatMessage, Reply, ToolCall, ToolResults, ToolSchema, UserMessage
from rolemesh_agents.models.extract import final_json, final_text
from rolemesh_agents.models.gateway import ModelGateway, reply_of
from rolemesh_protocol.conversion.declared_type import DeclaredType
from rolemesh_protocol.errors import CallFailed, Code, InvalidInput
from rolemesh_protocol.runs.calls import JournalEntry


class Offer(Protocol):
    """The tools and delegates that a model may call."""

    @property
    def names(self) -> Sequence[str]: ...

    @property
    def used_up(self) -> bool: ...

    async def schemas(self) -> tuple[ToolSchema, ...]: ...

    async def answer(self, call: ToolCall, offered_then: Collection[str]) -> str:
        """What the model is told. For a recorded turn, `offered_then` names what the model could call at the time."""


@dataclass(frozen=True)
class ConversationSpec:
    model: str
    prompt: str
    """Shared instructions first. The same bytes for every task, so that the provider's cache hits."""
    output: DeclaredType | None
    """None for text."""
    reasks: int
    problems: Callable[[Any], list[str]] = lambda _: []
    """What else is wrong with an answer of the right shape."""
    background: str = ""
    """Delimited data that follows the message."""
    follow_up: Callable[[int, Any], str | None] = lambda _number, _answer: None
    """What to say to the valid answer of this number, if it is not the last."""
    only_one: bool = False
    """The task has no other conversation, as is so for a model role."""


def _system(brief: ConversationSpec, offer: Offer, pinned: Sequence[Any]) -> str:
    parts = [brief.prompt, delimit.RULE if offer.names or brief.background else ""]
    if brief.output:
        matching = f" that matches this schema:\n{delimit.as_text(brief.output.schema)}" if brief.output.schema else "."
        parts.append(f"Give your final answer as nothing but JSON{matching}")
    if pinned:  # Last, as they differ from run to run.
        parts.append("\n- ".join(["These constraints always hold:", *map(delimit.as_text, pinned)]))
    return "\n\n".join(filter(None, parts))


async def converse(
    session: CallTracker,
    desk: ModelGateway,
    recorded: RecordedConversations,
    brief: ConversationSpec,
    offer: Offer,
    message: Any,
) -> Any:
    """The answer: text, or a value of the output's type."""
    system, said = _system(brief, offer, session.team.briefing.pinned), user_message(message)
    if brief.background:
        said = replace(said, text=f"{said.text}\n\n{brief.background}")
    turns: list[ChatMessage] = [said]
    request: dict[str, Any] = {"system": system, "user": said.text, "tools": list(offer.names)}
    news, identity = request, first_identity(request, [attached.data for attached in said.attachments])
    key = opening = session.journal.key("model", brief.model, identity)
    kept = deque(await recorded.to_keep(opening, request, only_one=brief.only_one))
    offered_then = {name for turn in kept for name in turn.request.get("tools", ())}
    entry: JournalEntry | None = None
    rejected: list[JournalEntry] = []
    answers, reasked, must_answer = 0, 0, False

    async def chat() -> Chat:
        schema = brief.output.schema if brief.output else None
        return Chat(system, tuple(turns), await offer.schemas(), schema or None, must_answer or offer.used_up)

    async def ask_after(previous: JournalEntry | None) -> JournalEntry:
        edited = previous and previous.opening != opening  # The journal then lacks today's prompt too.
        links: dict[str, Any] = {"opening": opening}
        if previous:
            links["follows"] = previous.number
        else:
            links |= {"setting": session.setting, "owned": session.team.owned_versions}
        try:
            return await desk.call(session, key, brief.model, request | news if edited else news, chat, **links)
        except CallFailed:
            if not (previous or brief.only_one):  # The call has left no entry that later attempts know it by.
                recorded.pair(opening, None)
            raise

    while True:
        replayed_names = offered_then if kept else set()
        entry = kept.popleft() if kept else await ask_after(entry)
        reply = reply_of(entry)
        _refuse_unfinished(reply, entry)
        if reply.calls:
            texts = await _all([offer.answer(call, replayed_names) for call in reply.calls])
            turns += (reply, ToolResults(tuple(texts)))
            news, rejected, must_answer = {"tool_results": texts}, [], False
        else:
            try:
                answer = _read(reply.text, brief.output)
                problems, must_answer = brief.problems(answer), False
            except InvalidInput as error:
                problems, must_answer = [str(error)], brief.output is not None
            rejected.append(entry)
            if problems and entry.number in session.asked:
                session.readings.append(Measurement("invalid_reply", entry.result["model"]))
            if not problems:
                answers, reasked, rejected = answers + 1, 0, []
                complaint = brief.follow_up(answers, answer)
                if complaint is None and not kept:
                    return answer
                complaint = complaint or kept[0].request["user"]  # Under an earlier output type it was not valid.
            elif (reasked := reasked + 1) > brief.reasks and not kept:
                message = f"model {brief.model} gave no valid answer in {reasked} tries: {'; '.join(problems)}"
                raise blaming(CallFailed(Code.INVALID_OUTPUT, message, retryable=True), *rejected)
            else:
                complaint = "\n- ".join(["Your answer was not accepted:", *problems]) + "\nGive the whole answer again."
            turns += (reply, UserMessage(complaint))
            news = {"user": complaint}
        identity = next_identity(identity, entry.number, news)
        key = session.journal.key("model", brief.model, identity)


def _refuse_unfinished(reply: Reply, entry: JournalEntry) -> None:
    model = entry.result["model"]
    if reply.finish == "refusal":
        raise blaming(CallFailed(Code.REFUSED, f"model {model} refused: {reply.text or 'it gave no reason'}"), entry)
    if reply.finish == "length":
        message = f"the reply of model {model} was cut off at its max_output_tokens. Raise that, or ask for less"
        raise blaming(CallFailed(Code.TRUNCATED, message), entry)


def _read(text: str, output: DeclaredType | None) -> Any:
    if not final_text(text).strip():
        raise InvalidInput("it is empty")
    if output is None:
        return final_text(text)
    kind = output.schema.get("type")
    return output.load(final_json(text, kind if kind in ("object", "array") else None))


async def _all(calls: list[Awaitable[str]]) -> list[str]:
    """In parallel. If one fails the attempt, the others are not left to run on."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
