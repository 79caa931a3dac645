"""This module builds a `Chat` from the parts that Chat Completions and Responses requests have in common."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from rolemesh_agents.integrations.openai_api.fields import Fields, invalid, refuse
from rolemesh_agents.models.chat import (
    Attachment,
    Chat,
    ChatMessage,
    Reply,
    ToolCall,
    ToolResults,
    ToolSchema,
    UserMessage,
)
from rolemesh_agents.models.extract import final_json
from rolemesh_agents.models.settings import call_settings
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.errors import InvalidInput

_DATA_URL = re.compile(r"data:(image/[\w.+-]+|application/pdf);base64,([A-Za-z0-9+/]+={0,2})")
_THINKING = {"none": "off", "minimal": "low", "xhigh": "high", "max": "high"}
_LABELS = (
    "metadata",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "store",
    "user",
)


class ChatBuilder:
    """A builder collects a request's messages in their order, and pairs each tool call with its result."""

    def __init__(self) -> None:
        self._system: list[str] = []
        self._turns: list[ChatMessage] = []
        self._results: dict[int, UserMessage] = {}
        """The results so far for the last reply, by the position of their call."""

    def add_message(self, role: str, content: UserMessage, path: str) -> None:
        if content.attachments and role != "user":
            refuse(f"an image or file in a message of the role {role!r} ({path})", "Put it in a user's message")
        if role in ("system", "developer"):
            self._system.append(content.text)
        elif role == "user":
            self._require_results()
            self._turns.append(content)
        elif role != "assistant":
            refuse(f"a message of the role {role!r:.80} ({path})")
        elif (last := self._open_reply()) and last.calls:
            self._turns[-1] = replace(last, text=last.text + content.text)
        else:
            self._turns.append(Reply(content.text))

    def add_call(self, call: ToolCall) -> None:
        if last := self._open_reply():
            self._turns[-1] = replace(last, calls=(*last.calls, call))
        else:
            self._turns.append(Reply(calls=(call,)))

    def add_result(self, call_id: str, result: UserMessage) -> None:
        calls = self._unanswered()
        position = next((position for position, call in calls.items() if call.id == call_id), None)
        if position is None:
            invalid(f"the result for {call_id!r:.80} follows no tool call with that id")
        self._results[position] = result
        if len(calls) == 1:
            results = [self._results.pop(position) for position in sorted(self._results)]
            self._turns.append(ToolResults(tuple(each.text for each in results)))
            # Not every provider takes files in a tool's result, so they follow in a message of their own.
            if attachments := tuple(one for each in results for one in each.attachments):
                self._turns.append(UserMessage("The tools returned these files.", attachments))

    def _open_reply(self) -> Reply | None:
        last = self._turns[-1] if self._turns else None
        return last if isinstance(last, Reply) else None

    def _unanswered(self) -> dict[int, ToolCall]:
        last = self._open_reply()
        return {
            position: call for position, call in enumerate(last.calls if last else ()) if position not in self._results
        }

    def _require_results(self) -> None:
        for call in self._unanswered().values():
            invalid(f"the tool call {call.id!r:.80} has no result")

    def build(
        self, request: Fields, schema: dict[str, Any] | None, max_tokens: Any, effort: Any, stop: tuple[str, ...] = ()
    ) -> Chat:
        """Read the fields that both APIs share. Fields that neither defines go to the provider as `extra_body`."""
        self._require_results()
        if not self._turns and not self._system:
            invalid("it has no message")
        tools = tuple(map(_tool, request.objects("tools")))
        tools, mode, named = _choose(tools, request)
        parallel_calls = request.take("parallel_tool_calls", bool, True)
        request.skip("model", "stream", "stream_options")
        request.skip_with_warning(*_LABELS)
        request.allow_only("service_tier", "auto", "default")
        request.allow_only("top_logprobs", 0)
        request.allow_only("moderation")
        settings = {name: request.take(name) for name in ("temperature", "top_p", "seed")}
        settings["thinking"] = _THINKING.get(str(effort), effort)
        for name in ("frequency_penalty", "presence_penalty", "logit_bias"):
            if not request.left.get(name):  # Libraries send these at their defaults, and many providers lack them.
                request.skip(name)
        return Chat(
            "\n\n".join(filter(None, self._system)),
            tuple(self._turns),
            tools,
            schema,
            must_answer=bool(tools) and mode == "none",
            must_call=named if mode == "required" else (),
            parallel_calls=parallel_calls,
            stop=stop,
            settings=call_settings(**settings, max_output_tokens=max_tokens, extra_body=request.left or None),
        )


def read_content(message: Fields, name: str) -> UserMessage:
    """Read a field that holds text, or a list of texts, images and files in the form of either API."""
    if isinstance(message.left.get(name, ""), str):
        return UserMessage(message.take(name, str, ""))
    texts: list[str] = []
    attachments: list[Attachment] = []
    for part in message.objects(name):
        match kind := part.take("type", str):
            case "text" | "input_text" | "output_text":
                texts.append(part.take("text", str))
                part.skip("annotations", "logprobs", "parsed", "id", "index")
            case "refusal":
                texts.append(part.take("refusal", str))
            case "image_url":
                attachments.append(_attachment(part.object("image_url"), "url"))
            case "file":
                attachments.append(_attachment(part.object("file"), "file_data"))
            case "input_image":
                attachments.append(_attachment(part, "image_url"))
            case "input_file":
                attachments.append(_attachment(part, "file_data"))
            case _:
                refuse(f"content of the type {kind!r:.80} ({part.path})")
        part.skip_with_warning("prompt_cache_breakpoint", "cache_control")
        part.close()
    return UserMessage("\n".join(texts), tuple(attachments))


def _attachment(part: Fields, name: str) -> Attachment:
    url = _DATA_URL.fullmatch(part.take(name, str, ""))
    if url is None:
        what = "a file that is given by its id or address, or that is neither an image nor a PDF"
        refuse(f"{what} ({part.path})", "Send an image or a PDF as a data: URL in Base64")
    part.skip_with_warning("detail", "filename", "prompt_cache_breakpoint", "cache_control")
    part.close()
    return Attachment(url[1], url[2])


def read_schema(answer_format: Fields) -> dict[str, Any] | None:
    """The answer's JSON Schema, or None for plain text."""
    kind = answer_format.take("type", str, "text")
    if kind not in ("text", "json_object", "json_schema"):
        refuse(f"the answer format {kind!r:.80}")
    schema: dict[str, Any] | None = {"type": "object"} if kind == "json_object" else None
    if kind == "json_schema":
        details = _nested(answer_format, "json_schema")
        schema = details.take("schema", dict)
        if description := details.take("description", str, ""):
            schema = {"description": description} | schema
        details.skip("name", "strict")
        details.close()
    answer_format.close()
    return schema


def with_bare_json(reply: Reply, chat: Chat) -> Reply:
    """OpenAI answers a schema with nothing but JSON. Other models may put a code fence or a sentence around it."""
    if chat.schema is None or reply.calls or reply.finish != "stop":
        return reply
    try:
        jsonvalue.loads(reply.text)
    except InvalidInput:
        with suppress(InvalidInput):  # The caller's own parser reports a reply that holds no JSON.
            return replace(reply, text=jsonvalue.dumps(final_json(reply.text)).decode())
    return reply


def _nested(fields: Fields, name: str) -> Fields:
    """Chat Completions nests under `name` the fields that Responses keeps beside `type`."""
    return fields.object(name) if name in fields.left else fields


def _function(tool: Fields) -> Fields:
    if (kind := tool.take("type", str)) != "function":
        refuse(f"a tool of the type {kind!r:.80}", "Only function tools can be metered and replayed")
    return _nested(tool, "function")


def _tool(tool: Fields) -> ToolSchema:
    function = _function(tool)
    parameters = function.take("parameters", dict, {}) or {"type": "object", "properties": {}}
    schema = ToolSchema(function.take("name", str), function.take("description", str, ""), parameters)
    function.skip("strict")  # A provider uses its strict mode wherever the schema allows it.
    function.skip_with_warning("output_schema")
    function.allow_only("allowed_callers", ["direct"])
    function.close()
    tool.close()
    return schema


def _choose(tools: tuple[ToolSchema, ...], request: Fields) -> tuple[tuple[ToolSchema, ...], str, tuple[str, ...]]:
    """Read `tool_choice`. Return the tools to offer, the mode, and the names that the mode applies to."""
    names = offered = tuple(tool.name for tool in tools)
    if isinstance(request.left.get("tool_choice", "auto"), str):
        mode = request.take("tool_choice", str, "auto")
    elif (choice := request.object("tool_choice")).left.get("type") == "allowed_tools":
        allowed = _nested(choice, "allowed_tools")
        mode = allowed.take("mode", str)
        names = tuple(_function(each).take("name", str) for each in allowed.objects("tools"))
        tools = tuple(tool for tool in tools if tool.name in names)
    else:
        mode = "required"
        names = (_function(choice).take("name", str),)
    if mode not in ("auto", "none", "required"):
        invalid(f"tool_choice must be auto, none, required or a function, and is {mode!r:.80}")
    if not set(names) <= set(offered) or (mode == "required" and not names):
        invalid("tool_choice asks for a tool that is not among `tools`")
    return tools, mode, names
