"""This module reads the answer in a model's last reply, or says why the reply is no answer."""

from collections.abc import Collection
from typing import Any

from rolemesh_agents.calls.journal import caused_by
from rolemesh_agents.conversation.passages import Passages
from rolemesh_agents.models.chat import Reply
from rolemesh_agents.models.extract import final_json, final_text, is_json
from rolemesh_agents.models.text_tool_calls import tool_called_in_text
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.conversion.declared_type import DeclaredType
from rolemesh_protocol.errors import CallFailed, Code, InvalidInput
from rolemesh_protocol.jsonvalue import as_text
from rolemesh_protocol.runs.calls import JournalEntry


class CallWrittenAsText(InvalidInput):
    """The model meant to call a tool, so it must stay free to do that when it is asked again."""


def raise_if_unfinished(reply: Reply, entry: JournalEntry) -> None:
    model = entry.result["model"]
    if reply.finish == "refusal":
        raise caused_by(CallFailed(Code.REFUSED, f"model {model} refused: {reply.text or 'it gave no reason'}"), entry)
    if reply.finish == "length":
        message = f"the reply of model {model} was cut off at its max_output_tokens. Raise that, or ask for less"
        raise caused_by(CallFailed(Code.TRUNCATED, message), entry)


def parse_answer(
    text: str, output: DeclaredType | None, offered: Collection[str], passages: Passages | None = None
) -> Any:
    """Return text, or a value of the output's type. Raises InvalidInput, with a message for the model."""
    answer = final_text(text)
    if not answer.strip():
        raise InvalidInput("it is empty")
    if offered and (tool := tool_called_in_text(answer, offered, may_be_json=not _may_look_like_a_call(output))):
        raise CallWrittenAsText(f"it calls {tool} in its text, so the tool was not run. Make a real tool call instead")
    if output is None:
        return answer
    value = _json_in(text, output, exact=True)
    return output.load(passages.resolve(value) if passages else value, source="reply")


def parse_released_answer(text: str, output: DeclaredType | None) -> Any:
    """Read an answer by the looser rules of release 0.1.0, which has accepted it and made a write because of it."""
    if not (answer := final_text(text)).strip():
        raise InvalidInput("it is empty")
    return answer if output is None else output.load(_json_in(text, output, exact=False), source="accepted")


def streamed_form(text: str, output: DeclaredType | None, passages: Passages | None) -> str:
    """An accepted answer as its readers get it. JSON comes without the words or the fence around it."""
    answer = final_text(text)
    if output is None or (is_json(answer) and not passages):
        return answer
    value = _json_in(text, output, exact=False)
    return jsonvalue.dumps(passages.resolve(value) if passages else value).decode()


def _json_in(text: str, output: DeclaredType, *, exact: bool) -> Any:
    kind = output.schema.get("type")
    return final_json(text, kind if kind in ("object", "array") else None, exact=exact)


def _may_look_like_a_call(output: DeclaredType | None) -> bool:
    schema = as_text(output.schema) if output else ""
    return '"arguments"' in schema or '"parameters"' in schema
