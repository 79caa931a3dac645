"""This module makes a tool of a Python function."""

import inspect
from functools import partial
from typing import Annotated, Any

from pydantic import ConfigDict, Field, PydanticUserError, create_model
from pydantic.fields import FieldInfo

from rolemesh_agents.calls.tool_schema import ToolSchema
from rolemesh_agents.functions.calling import call_function
from rolemesh_agents.functions.context import BaseContext
from rolemesh_agents.functions.signature import NAME_THE_PARAMETERS, Signature, hint_of
from rolemesh_agents.tools.gateway import BoundCall, checked_result
from rolemesh_protocol.conversion import convert
from rolemesh_protocol.conversion.declared_type import ANY_JSON, DeclaredType
from rolemesh_protocol.conversion.serialization_loss import MASKED
from rolemesh_protocol.errors import InvalidMesh


class FunctionTool:
    """This tool calls a function, whose type hints give its schema and whose docstring gives its description."""

    def __init__(self, name: str, function: Any, description: str | None) -> None:
        if inspect.isclass(function):
            raise InvalidMesh("a tool must be a function")
        self._function = function
        self._signature = Signature.of(function)
        if self._signature.is_variadic and not self._signature.parameters:
            raise InvalidMesh(f"a model cannot tell what its arguments are. {NAME_THE_PARAMETERS}")
        # The fields use aliases, because a parameter may have a name that Pydantic reserves.
        fields: dict[str, Any] = {
            f"argument_{index}": (_aliased(hint_of(parameter), parameter), _default(parameter))
            for index, parameter in enumerate(self._signature.parameters)
        }
        try:
            model = create_model(name, __config__=ConfigDict(extra="forbid", allow_inf_nan=False), **fields)
        except PydanticUserError as error:
            raise InvalidMesh(f"the type of a parameter cannot be checked: {str(error).partition('. ')[0]}") from None
        self._arguments = DeclaredType.of(model, "arguments")
        self._result = DeclaredType.of(self._signature.returns, "result")
        self._schema = ToolSchema(name, description or self._signature.doc, self._arguments.schema)

    async def schema(self) -> ToolSchema:
        return self._schema

    async def bind(self, arguments: dict[str, Any]) -> tuple[dict[str, Any], BoundCall]:
        model = self._arguments.load(arguments)
        names = [parameter.name for parameter in self._signature.parameters]
        values = dict(zip(names, vars(model).values(), strict=True))

        async def run(ctx: BaseContext) -> Any:
            positional, named = self._signature.arguments(values, ctx)
            call = partial(self._function, *positional, **named)
            returned = await call_function(call, is_async=self._signature.is_async, threads=None)
            return checked_result(self._result, returned)

        return self._shown(model, arguments), run

    def _shown(self, model: Any, given: dict[str, Any]) -> Any:
        """The arguments that approval rules, approvers and the journal see. Only a secret is hidden from them."""
        assert self._arguments.adapter
        shown, losses = convert.dump(self._arguments.adapter, model)
        changed = {type(model).model_fields[loss.path[0]].alias for loss in losses if loss.cause != MASKED}
        return ANY_JSON.plain(shown | {name: value for name, value in given.items() if name in changed})


def _aliased(hint: Any, parameter: inspect.Parameter) -> Any:
    own = (parameter.default,) if isinstance(parameter.default, FieldInfo) else ()
    return Annotated[hint, *own, Field(alias=parameter.name, title=parameter.name)]


def _default(parameter: inspect.Parameter) -> Any:
    if isinstance(parameter.default, FieldInfo):
        return Field()
    return ... if parameter.default is parameter.empty else parameter.default
