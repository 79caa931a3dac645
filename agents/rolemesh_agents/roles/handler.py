"""This module loads a role whose work is done by a Python handler, and reads its contract from the type hints."""

import inspect
import sys
import typing
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack
from pathlib import Path
from typing import Any

from rolemesh_agents.functions.loading import code_digest, describe_error, import_object
from rolemesh_agents.functions.signature import OneValueCall, Signature
from rolemesh_agents.integrations.current import CURRENT_CALLS
from rolemesh_agents.roles.context import Context
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.conversion.declared_type import DeclaredType
from rolemesh_protocol.errors import InvalidMesh
from rolemesh_protocol.messages.result import Result
from rolemesh_protocol.runs.records import RoleContract

RoleFunction = Callable[[Any, Context], Any]


class RoleImplementation(typing.Protocol):
    """This is the interface of whatever does a role's work."""

    input: DeclaredType
    output: DeclaredType
    """The type that the function's return value is checked against."""
    declared_output: DeclaredType
    """The type that the role promises. A guard's rewrite of the output is checked against it."""
    contract: RoleContract
    is_async: bool
    needs_context: bool

    async def build(self, resources: AsyncExitStack) -> RoleFunction:
        """Return the function to call for each attempt. `resources` is closed when the worker stops."""

    def result_of(self, output: Any) -> Result[Any]:
        """The result for an output that a guard has rewritten."""
        return Result(output)

    def warnings(self) -> list[str]:
        """What `rolemesh check` says about the role's code."""
        return []


def contract_of(definition: Any, input_type: DeclaredType, output_type: DeclaredType) -> RoleContract:
    """The contract's `revision` field is the role's code version: a digest of its definition and schemas."""
    schemas = {"input_schema": input_type.schema, "output_schema": output_type.schema_for("serialization")}
    return RoleContract.model_validate({"revision": jsonvalue.fingerprint([definition, schemas])[:16], **schemas})


class Handler(RoleImplementation):
    """A handler is a user's function or class that does a role's work."""

    def __init__(self, reference: str, folder: Path, override: Any = None, definition: Any = None) -> None:
        """`definition` holds the settings that affect the handler's results, which are part of its code version."""
        self._folder = folder
        self._target = import_object(reference, folder) if override is None else override
        signature = Signature.of(self._target)
        self.input = self._read_input(signature)
        self.output = self.declared_output = DeclaredType.of(_output_hint(signature.returns), "output")
        self.is_async = signature.is_async
        # An integration, such as a middleware, makes calls for a handler that need not take `ctx` itself.
        self.needs_context = signature.context is not None or "rolemesh.integrations" in sys.modules
        code = code_digest(reference.partition(":")[0], folder)
        self.contract = contract_of([reference, code, definition], self.input, self.output)

    def _read_input(self, signature: Signature) -> DeclaredType:
        self._call = OneValueCall(signature, "handler")
        return DeclaredType.of(self._call.hint, "input")

    def _enter(self, ctx: Context) -> None:
        CURRENT_CALLS.set((lambda: ctx.calls.agents) if self.needs_context else None)

    async def build(self, resources: AsyncExitStack) -> RoleFunction:
        """A class is instantiated once, and entered if it is a context manager."""
        target = self._target
        try:
            if inspect.isclass(target):
                target = target()
                if isinstance(target, AbstractAsyncContextManager):
                    await resources.enter_async_context(target)
                elif isinstance(target, AbstractContextManager):
                    resources.enter_context(target)
        except (Exception, SystemExit) as error:  # noqa: BLE001 - the user's code
            raise InvalidMesh(f"it failed to start: {describe_error(error, self._folder)}") from None

        def call(value: Any, ctx: Context) -> Any:
            self._enter(ctx)
            return self._call(target, value, ctx)

        return call


def _output_hint(hint: Any) -> Any:
    """`Result[T]` and `T | Result[T]` both promise T."""
    if hint is Result or typing.get_origin(hint) is Result:
        return next(iter(typing.get_args(hint)), Any)
    if typing.get_origin(hint) in (typing.Union, type(int | str)):
        return typing.Union[tuple(map(_output_hint, typing.get_args(hint)))]  # noqa: UP007
    return hint
