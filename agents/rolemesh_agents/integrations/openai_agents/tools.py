"""This module makes the calls of an agent's function tools through the mesh."""

import copy
import inspect
import typing
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from agents import (
    FunctionTool,
    ModelBehaviorError,
    ToolOriginType,
    ToolOutputFileContent,
    ToolOutputImage,
    ToolOutputText,
)
from agents.tool import get_function_tool_origin, invoke_function_tool  # No exported name does these two jobs.
from agents.tool_context import ToolContext
from pydantic_core import to_jsonable_python

from rolemesh_agents.integrations.calls import AgentCalls
from rolemesh_agents.integrations.instances import instances_of
from rolemesh_agents.integrations.tools import DELEGATING, UNLISTED, Changeable, Run, ToolError
from rolemesh_agents.models.extract import parsed_if_json
from rolemesh_agents.tools.gateway import FrameworkError
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.conversion.declared_type import ANY_JSON, DeclaredType
from rolemesh_protocol.errors import InvalidInput, InvalidMesh, RetryableError
from rolemesh_protocol.mesh.model.resources import ApprovalRule

_COPIED_FIELDS = (
    *("is_enabled", "tool_input_guardrails", "tool_output_guardrails", "custom_data_extractor"),
    *("strict_json_schema", "defer_loading", "allowed_callers"),
)
_CONTENT = (ToolOutputText, ToolOutputImage, ToolOutputFileContent)


CallWrapper = Callable[[ToolContext[Any], Callable[[], Awaitable[Any]]], Awaitable[Any]]


def runs_agent(tool: FunctionTool) -> bool:
    origin = get_function_tool_origin(tool)
    return origin is not None and origin.type == ToolOriginType.AGENT_AS_TOOL


def all_tool_names() -> set[str]:
    return {name for tool in instances_of(FunctionTool) if (name := vars(tool).get("name"))}


async def resolved(value: Any) -> Any:
    """The SDK's callbacks may be sync or async."""
    return await value if inspect.isawaitable(value) else value


@dataclass
class JournalledTool:
    """This class calls one of the user's tools. The SDK's rules for its errors and its timeout still apply."""

    _tool: FunctionTool
    _calls: AgentCalls
    _tool_errors: dict[str, Exception]
    """The exceptions that the SDK has turned into text for the model, by the id of their call."""
    _wrap_call: CallWrapper
    """This wraps each real run of the tool. A replayed call does not reach it."""

    def as_tool(self) -> FunctionTool:
        copied = copy.copy(self._tool)
        copied.on_invoke_tool = self._call
        # The mesh asks for approval, and the timeout must not count the wait for that or for limits.
        copied.needs_approval = False
        copied.timeout_seconds = None
        if copied.output_json_schema:
            # The SDK would check an error's text against that schema too. `_as_json` writes the results instead.
            fields = {name: getattr(copied, name) for name in _COPIED_FIELDS}
            return FunctionTool(copied.name, copied.description, copied.params_json_schema, self._call, **fields)
        return copied

    async def _call(self, context: ToolContext[Any], written: str) -> Any:
        arguments = _parse(written)
        try:
            result = await self._calls.call_tool(
                self._tool.name,
                {"input": written} if arguments is None else arguments,
                lambda: self._run(context, written),
                call_id=context.tool_call_id,
                needs_approval=await self._needs_approval(context, arguments),
                unlisted=DELEGATING if runs_agent(self._tool) else UNLISTED,
                deps=context.context,
                changeable=self._changeable(context),
            )
        except FrameworkError as error:
            return error.details
        except ToolError as error:
            if error.raised:
                raise
            return str(error)
        with suppress(InvalidInput):
            return self._result_type.load(result)
        return result

    def _changeable(self, context: ToolContext[Any]) -> Changeable | None:
        """The SDK has run a tool's input guardrails on the model's arguments, so others would get round them."""
        if self._tool.tool_input_guardrails:
            return None

        async def prepare(changed: dict[str, Any]) -> tuple[dict[str, Any], Run]:
            changed_context = copy.copy(context)
            changed_context.tool_arguments = jsonvalue.dumps(changed).decode()
            return changed, partial(self._run, changed_context, changed_context.tool_arguments)

        return Changeable(lambda: self._tool.params_json_schema, prepare)

    async def _run(self, context: ToolContext[Any], written: str) -> Any:
        is_enabled = self._tool.is_enabled
        if callable(is_enabled) and context.agent and not await resolved(is_enabled(context, context.agent)):
            raise ModelBehaviorError(f"the tool {self._tool.name} has been disabled since the model called it")
        invoke = partial(invoke_function_tool, function_tool=self._tool, context=context, arguments=written)
        output = await self._wrap_call(context, invoke)
        if error := self._tool_errors.pop(context.tool_call_id, None):
            if isinstance(error, RetryableError):
                raise error
            raise FrameworkError(f"{type(error).__name__}: {error}", output)
        return self._as_json(output)

    @cached_property
    def _result_type(self) -> DeclaredType:
        try:
            return DeclaredType.of(typing.get_type_hints(self._tool.__wrapped__)["return"], "result")
        except (AttributeError, InvalidMesh, KeyError, NameError, TypeError):
            return ANY_JSON

    def _as_json(self, output: Any) -> Any:
        """The SDK shows the model `str(output)`. That text is recorded, unless the same object can be rebuilt."""
        if isinstance(output, str):
            return output
        if self._tool.output_json_schema:
            return jsonvalue.dumps(to_jsonable_python(output)).decode()
        parts = output if isinstance(output, list | tuple) else [output]
        if any(isinstance(part, _CONTENT) for part in parts):
            return to_jsonable_python(output, exclude_none=True)
        text = str(output)
        with suppress(InvalidInput):
            value = self._result_type.plain(output)
            if str(self._result_type.load(value)) == text:
                return value
        return text

    async def _needs_approval(self, context: ToolContext[Any], arguments: dict[str, Any] | None) -> bool:
        """A rule cannot judge arguments that the tool would first convert or complete, so a person is asked."""
        rule = self._tool.needs_approval
        listed = self._calls.role.agent_tools.get(self._tool.name)
        is_conditional = listed and isinstance(listed.approval, ApprovalRule) and isinstance(listed.approval.when, str)
        if (callable(rule) or is_conditional) and not self._is_exact(arguments):
            return True
        if not callable(rule):
            return rule
        return bool(await resolved(rule(context, arguments or {}, context.tool_call_id)))

    def _is_exact(self, arguments: dict[str, Any] | None) -> bool:
        schema = self._tool.params_json_schema
        try:
            DeclaredType.of(schema, "arguments").load(arguments)
        except (InvalidInput, InvalidMesh):
            return False
        return arguments is not None and arguments.keys() >= schema.get("properties", {}).keys()


def _parse(written: str) -> dict[str, Any] | None:
    arguments = parsed_if_json(written)
    return arguments if isinstance(arguments, dict) else None
