"""This module journals the durable operations that Pydantic AI hands to an engine: those of tools and capabilities."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_ai import ApprovalRequired, CallDeferred, ModelRetry, ToolFailed
from pydantic_ai.durable_exec import (
    CapabilityOperationParams,
    DurableOperation,
    DurableOperationBackend,
    ToolsetCallToolParams,
    durable_unit_scope,
)
from pydantic_core import PydanticSerializationError, to_jsonable_python

from rolemesh_agents.integrations.pydantic_ai.current_run import CURRENT_RUN, agent_code
from rolemesh_agents.integrations.tools import Changeable, Run, ToolError
from rolemesh_agents.tools.gateway import FrameworkError, InvalidResult
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.errors import InvalidInput
from rolemesh_protocol.jsonvalue import as_text
from rolemesh_protocol.messages.envelope import describe_errors

_ANY: TypeAdapter[Any] = TypeAdapter(Any)
_WHOLE_RECORD = "pydantic_ai"
"""A plain result is journalled as it is. Any other, such as one with files, has Pydantic AI's record under this key."""
_PLAIN = {"kind": "tool_return", "content_file_digests": []}
"""The other fields of that record, if the result is plain."""
_EXCEPTION_KINDS = (
    "model_retry",
    "tool_failed",
    "validation_error",
    "approval_required",
    "call_deferred",
    "run_cancelled",
)
_DIFFERS_ON_REPLAY = ("timestamp", "request_timestamp", "duration", "run_id", "conversation_id")


class JournalBackend(DurableOperationBackend[None]):
    """This backend runs each operation through the current attempt's calls."""

    def bind(self, operation: DurableOperation[Any, Any, Any]) -> "_JournalledOperation":
        return _JournalledOperation(operation)

    def config_for_tool(self, operation: DurableOperation[Any, Any, Any], *, tool: object, tool_name: str) -> None:
        """A tool's settings are in mesh.yaml."""

    def registrations(self) -> Sequence[Callable[..., object]]:
        return ()


@dataclass
class _JournalledOperation:
    operation: DurableOperation[Any, Any, Any]

    async def __call__(self, params: Any, *, config: object | None = None) -> Any:
        calls = CURRENT_RUN.get().calls
        if isinstance(params, ToolsetCallToolParams):
            record = await self._call_tool(params)
        elif isinstance(params, CapabilityOperationParams):
            ctx, operation = params.run_context, self.operation.operation_id
            name = ".".join(vars(operation).values())
            request = _as_json([ctx.prompt, ctx.run_step, ctx.tool_call_id, params.arguments], _DIFFERS_ON_REPLAY)
            record = await calls.checkpoint(name, request, lambda: self._run(params))
        else:
            await calls.refuse("a workspace outside of a tool")
        return self.operation.result_codec.load(record)

    async def _run(self, params: Any) -> Any:
        with agent_code(CURRENT_RUN.get()), durable_unit_scope():
            result = await self.operation.handler(params)
        try:
            return self.operation.result_codec.dump(result)
        except (PydanticSerializationError, TypeError, ValueError) as error:
            raise InvalidResult(f"it ran, but its result is not valid: {error}") from None

    async def _call_tool(self, call: ToolsetCallToolParams) -> Any:
        """Return Pydantic AI's record of how the call ended."""

        async def run_tool(call: ToolsetCallToolParams) -> Any:
            record = await self._run(call)
            if record["kind"] in _EXCEPTION_KINDS:
                raise FrameworkError(as_text(record.get("message", record.get("errors", record["kind"]))), record)
            is_plain = _PLAIN | record == _PLAIN | {"result": record.get("result")}
            return record["result"] if is_plain and not _is_whole_record(record["result"]) else {_WHOLE_RECORD: record}

        async def prepare(changed: dict[str, Any]) -> tuple[dict[str, Any], Run]:
            validated = replace(call, tool_args=await _validated(call, changed))
            return _arguments(validated), partial(run_tool, validated)

        schema = call.tool.tool_def.parameters_json_schema if call.tool else {}
        run, call_id = CURRENT_RUN.get(), call.ctx.tool_call_id or ""
        try:
            result = await run.calls.call_tool(
                call.name,
                _arguments(call),
                partial(run_tool, call),
                call_id=call_id,
                needs_approval=call_id in run.needing_approval,
                deps=call.ctx.deps,
                changeable=Changeable(lambda: schema, prepare),
            )
        except FrameworkError as error:
            if error.is_rewritten and "errors" in error.details:
                return error.details | {"kind": "model_retry", "message": str(error)}
            return error.details | ({"message": str(error)} if "message" in error.details else {})
        except ToolError as error:
            if error.raised:
                raise
            raise ToolFailed(str(error)) from None
        return result[_WHOLE_RECORD] if _is_whole_record(result) else _PLAIN | {"result": result}


async def _validated(call: ToolsetCallToolParams, changed: dict[str, Any]) -> dict[str, Any]:
    """Pass an approver's arguments through the tool's types and its `args_validator`. Raises InvalidInput."""
    assert call.tool
    try:
        written = jsonvalue.dumps(changed)
        arguments: dict[str, Any] = call.tool.args_validator.validate_json(written, context=call.ctx.validation_context)
        if (check := call.tool.args_validator_func) and inspect.isawaitable(verdict := check(call.ctx, **arguments)):
            await verdict
    except ValidationError as error:
        raise InvalidInput(describe_errors(error)) from None
    except (ModelRetry, ToolFailed, CallDeferred) as error:
        raise InvalidInput(str(error)) from None
    except ApprovalRequired:
        pass  # A person has just approved these arguments.
    return arguments


def _is_whole_record(result: Any) -> bool:
    return isinstance(result, dict) and result.keys() == {_WHOLE_RECORD}


def _arguments(call: ToolsetCallToolParams) -> dict[str, Any]:
    """The validated arguments, as the model sees them: the fields of a tool's only parameter stand at the top."""
    arguments: dict[str, Any] = _as_json(call.tool_args)
    declared = call.tool.tool_def.parameters_json_schema.get("properties") if call.tool else None
    if declared and len(arguments) == 1:
        ((name, fields),) = arguments.items()
        if name not in declared and isinstance(fields, dict):
            return fields
    return arguments


def _as_json(value: Any, without: Sequence[str] = ()) -> Any:
    """JSON that is the same in every process. So it has no defaults, which may be random, and its sets are sorted."""

    def stable(part: Any) -> Any:
        if isinstance(part, dict):
            return {key: stable(inner) for key, inner in part.items() if key not in without}
        if isinstance(part, set | frozenset):
            return sorted(map(stable, part), key=repr)
        return [stable(inner) for inner in part] if isinstance(part, list | tuple) else part

    dumped = _ANY.dump_python(value, by_alias=True, exclude_unset=True)
    return to_jsonable_python(stable(dumped), bytes_mode="base64", inf_nan_mode="strings", fallback=repr)
