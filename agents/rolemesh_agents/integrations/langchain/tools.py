"""This module makes a tool's calls through the mesh.

The middleware puts a stand-in in the tool's place, and does not journal its own handler. So each real run of the tool
passes the journal and the limits, whatever middleware comes before or after ours.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

from langchain.agents.middleware import ToolCallRequest
from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool
from langgraph.errors import GraphBubbleUp, ParentCommand
from pydantic import BaseModel, SkipValidation, ValidationError

from rolemesh_agents.integrations.instances import instances_of
from rolemesh_agents.integrations.langchain import errors
from rolemesh_agents.integrations.langchain.attempt import Attempt, current_attempt, run_blocking
from rolemesh_agents.integrations.langchain.results import ToolResultCodec
from rolemesh_agents.integrations.tools import UNLISTED, Changeable, Run, ToolError
from rolemesh_agents.tools.gateway import FrameworkError
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.errors import CallFailed, Code, InvalidInput, RetryableError
from rolemesh_protocol.mesh.model.resources import ApprovalRule

_RUNNING: ContextVar[tuple["_Call", ...]] = ContextVar("running_calls", default=())
"""The journalled calls that the current code runs in."""
_INNER_WRITE = "subagent_wrote_with"
"""A call's record names under this key a write that was made inside it, because a replay does not go inside."""

NAMESPACE = "langgraph_checkpoint_ns"
"""The key of a node's namespace in LangGraph's metadata."""
INTERRUPT_ADVICE = "To wait for a person, give the tool `approval: required` under `agent_tools`"


def all_tool_names() -> set[str]:
    return {name for tool in instances_of(BaseTool) if (name := vars(tool).get("name"))}


def is_journalled(call_id: str) -> bool:
    return any(call.id == call_id for call in _RUNNING.get())


class JournalledTool(BaseTool):
    """This stand-in looks like the user's tool to other middleware."""

    request: SkipValidation[Any]

    @classmethod
    def of(cls, request: ToolCallRequest) -> "JournalledTool":
        return cls.model_construct(
            **{name: getattr(request.tool, name) for name in BaseTool.model_fields}, request=request
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self.request.tool, name)

    def get_input_schema(self, config: RunnableConfig | None = None) -> Any:
        return self.request.tool.get_input_schema(config)

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        run = partial(asyncio.to_thread, self.request.tool.invoke, config=config, **kwargs)
        return run_blocking(_Call(current_attempt(), self.request, input, run).make)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        run = partial(self.request.tool.ainvoke, config=config, **kwargs)
        return await _Call(current_attempt(), self.request, input, run).make()

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(f"call the tool {self.name} with `invoke` or `ainvoke`, so that the mesh can journal it")


@dataclass
class _Call:
    """This is one call of a tool. `_given` is LangChain's tool call, with the injected arguments."""

    _attempt: Attempt
    _request: Any
    _given: Mapping[str, Any]
    _invoke: Callable[[Any], Awaitable[Any]]

    def __post_init__(self) -> None:
        self._tool: BaseTool = self._request.tool
        self.id: str = self._given["id"]
        self.notes: dict[str, str] = {}
        self._namespace: str = self._request.runtime.config.get("metadata", {}).get(NAMESPACE, "")
        self._settings = self._attempt.calls.role.agent_tools.get(self._tool.name, UNLISTED)
        state = self._request.state
        history = state.get("messages", ()) if isinstance(state, Mapping) else getattr(state, "messages", state)
        self._codec = ToolResultCodec(self._tool, self.id, history if isinstance(history, list) else ())

    async def make(self) -> Any:
        try:
            recorded = await self._outcome()
        except FrameworkError as error:
            # If this fails the attempt, the cause has the retry make the call again, unless it is a write.
            cause = CallFailed(Code.TOOL_ERROR, f"tool {self._tool.name}", retryable=self._settings.effect != "write")
            cause.entries = error.entries
            raise errors.rebuilt(error) from cause
        except ToolError as error:
            if error.raised:
                raise
            return ToolMessage(str(error), name=self._tool.name, tool_call_id=self.id, status="error")
        result = self._codec.load(recorded)
        if isinstance(result, ParentCommand):
            raise result
        return result

    async def _outcome(self) -> Any:
        """A write runs once. If middleware or a retry policy calls it again, it gives the same outcome."""
        arguments, are_valid = self._arguments(self._given["args"])
        # A graph's own code may give many calls one id, so such an id counts only within one run of a node.
        scope = "" if self._attempt.calls.gave_id(self.id) else self._namespace
        key = jsonvalue.fingerprint([self._tool.name, scope, self.id, arguments])
        if earlier := self._attempt.writes.get(key):
            return earlier.result() if earlier.done() else await asyncio.shield(earlier)
        rule = self._settings.approval
        # A rule cannot judge arguments of other types than it expects, so a person is asked.
        needs_approval = not are_valid and isinstance(rule, ApprovalRule) and isinstance(rule.when, str)
        if is_write := self._settings.effect == "write":
            await self._refuse_in_retried_node()
        call = asyncio.create_task(
            self._attempt.calls.call_tool(
                self._tool.name,
                arguments,
                partial(self._run, self._given),
                call_id=self.id,
                needs_approval=needs_approval,
                deps=self._request.runtime.context,
                changeable=Changeable(self._schema, self._prepare),
            )
        )
        if is_write:
            self._note_write(key, call, self._tool.name)
        record = None
        try:
            record = await asyncio.shield(call)
        except FrameworkError as error:
            record = error.details
            raise
        finally:
            notes = record if isinstance(record, dict) else self.notes
            if inner_write := notes.get(_INNER_WRITE):
                self._note_write(key, call, inner_write)
        return record

    def _note_write(self, key: str, call: asyncio.Future[Any], tool: str) -> None:
        self._attempt.writes[key] = call
        self._attempt.written_in[self._namespace] = tool
        for enclosing in _RUNNING.get():
            enclosing.notes[_INNER_WRITE] = tool

    async def _refuse_in_retried_node(self) -> None:
        for node, earlier in list(self._attempt.retried.items()):
            if self._namespace.startswith(node):
                name = node.rpartition("|")[2].partition(":")[0]
                what = f"a write by {self._tool.name}, in a retry of the node {name!r} that has called {earlier},"
                await self._attempt.refuse(what, "Remove the node's RetryPolicy: the role's `retries` repeat no write")

    def _schema(self) -> dict[str, Any]:
        schema: Any = self._tool.tool_call_schema
        if isinstance(schema, dict):
            return schema
        return schema.model_json_schema(by_alias=False) if issubclass(schema, BaseModel) else {}

    async def _prepare(self, changed: dict[str, Any]) -> tuple[dict[str, Any], Run]:
        """The arguments that LangChain has injected stay as they are."""
        own = self._given["args"]
        visible = {*self._arguments(own)[0], *self._tool.args}
        given = changed | {name: value for name, value in own.items() if name not in visible}
        schema: Any = self._tool.args_schema
        if isinstance(schema, type) and issubclass(schema, BaseModel):
            try:
                schema.model_validate(given)
            except ValidationError as error:
                # LangChain injects some arguments only when it runs the tool.
                if wrong := [each["msg"] for each in error.errors() if not each["loc"] or each["loc"][0] in visible]:
                    raise InvalidInput("; ".join(wrong)) from None
        return changed | self._arguments(given)[0], partial(self._run, {**self._given, "args": given})

    def _arguments(self, given: Mapping[str, Any]) -> tuple[dict[str, Any], bool]:
        """The model's arguments with their declared types and plain defaults, and whether they are valid."""
        schema: Any = self._tool.tool_call_schema
        if not (isinstance(schema, type) and issubclass(schema, BaseModel)):
            names = (*self._request.tool_call["args"], *self._tool.args)
            return {name: given[name] for name in names if name in given}, isinstance(schema, dict)
        fields = schema.model_fields
        try:
            parsed = schema.model_validate(given)
        except ValidationError:
            return {name: value for name, value in given.items() if name in fields}, False
        defaults = {name: each.default for name, each in fields.items() if isinstance(each.default, str | int | float)}
        return defaults | parsed.model_dump(mode="json", exclude_unset=True), True

    async def _run(self, call: Mapping[str, Any]) -> Any:
        token = _RUNNING.set((*_RUNNING.get(), self))
        try:
            result = await self._invoke(call)
        except ParentCommand as command:
            result = command
        except GraphBubbleUp:
            await self._attempt.refuse(f"an interrupt in the tool {self._tool.name}", INTERRUPT_ADVICE)
        except (CallFailed, RetryableError):
            raise
        except Exception as error:  # noqa: BLE001 - the user's code
            raise errors.recorded(error, self.notes) from None
        finally:
            _RUNNING.reset(token)
        return self._codec.dump(result, self.notes)
