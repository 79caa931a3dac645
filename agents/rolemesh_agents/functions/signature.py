"""This module works out how to call a handler, tool or guard, through whatever binds, wraps or decorates it.

`inspect.signature` is not enough. It shows what a partial has bound as defaults that a caller may replace, and it shows
a decorated function's parameters even where the decorator takes other ones.
"""

import inspect
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from inspect import Parameter
from typing import Any

from rolemesh_agents.functions.context import BaseContext
from rolemesh_protocol.errors import InvalidMesh

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_ANYTHING = [Parameter("args", Parameter.VAR_POSITIONAL), Parameter("kwargs", Parameter.VAR_KEYWORD)]
NAME_THE_PARAMETERS = "Name its parameters, or put `@functools.wraps` on the wrapper of its decorator"


@dataclass(frozen=True)
class Signature:
    """A signature lists the parameters that a caller still has to fill, with their annotations evaluated."""

    all: list[Parameter]
    returns: Any
    is_async: bool
    doc: str

    @classmethod
    def of(cls, target: Any) -> "Signature":
        """For a class, the signature of its instances. Raises InvalidMesh."""
        if not callable(target) or (inspect.isclass(target) and "__call__" not in dir(target)):
            raise InvalidMesh("it must be a function, or a class with a __call__ method")
        function, doc = target, None
        while isinstance(function, partial):
            doc = doc or vars(function).get("__doc__")
            function = function.func
        if function is not target and inspect.isclass(function):
            raise InvalidMesh("it is a partial of a class. Make an instance, and name that")
        doc = doc or inspect.getdoc(function)
        if not inspect.isroutine(function):
            function = function.__call__
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise InvalidMesh("it is a generator. Return the whole output instead")
        try:
            parameters, returns = _read(target)
        except NameError as error:
            raise InvalidMesh(f"its type hints cannot be read: {error}. Import the type at run time") from None
        return cls(parameters, returns, inspect.iscoroutinefunction(function), inspect.cleandoc(doc or ""))

    @property
    def context(self) -> Parameter | None:
        return next(filter(_is_context, self.all), None)

    @property
    def parameters(self) -> list[Parameter]:
        """The named parameters, apart from `ctx`."""
        return [each for each in self.all if each.kind not in _VARIADIC and each is not self.context]

    @property
    def is_variadic(self) -> bool:
        return any(each.kind in _VARIADIC for each in self.all)

    def arguments(self, values: Mapping[str, Any], ctx: BaseContext) -> tuple[list[Any], dict[str, Any]]:
        """The positional and keyword arguments for a call with these values."""
        keywords = {**values, self.context.name: ctx} if self.context else dict(values)
        by_position = [each for each in self.all if each.kind is Parameter.POSITIONAL_ONLY]
        return [keywords.pop(each.name, each.default) for each in by_position], keywords


class OneValueCall:
    """This class calls a function that takes one value and optionally `ctx`, as handlers and guards do."""

    def __init__(self, signature: Signature, what: str) -> None:
        """Raises InvalidMesh if the function could not be given its value."""
        named = signature.parameters
        if extra := [each.name for each in named[1:] if each.default is each.empty]:
            raise InvalidMesh(
                f"a {what} takes one input and optionally `ctx`, but this one also needs {', '.join(extra)}. "
                "Gather them in one Pydantic model"
            )
        rest = [each for each in signature.all if each.kind is Parameter.VAR_POSITIONAL]
        self.parameter = next(iter(named or rest), None)
        """The parameter that takes the value, or None if the function has none."""
        if self.parameter is None and signature.is_variadic:
            raise InvalidMesh(f"it has no parameter for its input. {NAME_THE_PARAMETERS}")
        self.hint = hint_of(self.parameter) if self.parameter else Any
        # The value goes by position where it can, because a wrapper's `*args` may be read by position.
        count = 0
        if self.parameter and (
            not named or (self.parameter is signature.all[0] and self.parameter.kind in _POSITIONAL)
        ):
            count = signature.all.index(self.parameter) + 1
        self._positional = [
            each for index, each in enumerate(signature.all) if index < count or each.kind is Parameter.POSITIONAL_ONLY
        ]
        self._context = signature.context
        self._keywords = [each for each in (self.parameter, self._context) if each and each not in self._positional]
        self._takes_only_value = self._positional == [self.parameter] and not self._keywords

    def __call__(self, function: Any, value: Any, ctx: BaseContext) -> Any:
        if self._takes_only_value:
            return function(value)

        def fill(each: Parameter) -> Any:
            if each is self.parameter:
                return value
            return ctx if each is self._context else each.default

        return function(*map(fill, self._positional), **{each.name: fill(each) for each in self._keywords})


def hint_of(parameter: Parameter) -> Any:
    return Any if parameter.annotation is parameter.empty else parameter.annotation


def _is_context(parameter: Parameter) -> bool:
    hints = (parameter.annotation, *typing.get_args(parameter.annotation))
    is_typed = any(type(hint) is type and issubclass(hint, BaseContext) for hint in hints)
    return parameter.kind not in _VARIADIC and (is_typed or parameter.name == "ctx")


def _read(target: Any) -> tuple[list[Parameter], Any]:
    """The parameters that are left to fill, and the return type."""
    if isinstance(target, partial):
        parameters, returns = _read(target.func)
        return _bind(parameters, len(target.args), target.keywords), returns
    if inspect.ismethod(target):
        parameters, returns = _read(target.__func__)
        return _bind(parameters, 1, {}), returns
    if inspect.isclass(target):
        parameters, returns = _read(target.__call__)
        takes_self = not isinstance(inspect.getattr_static(target, "__call__"), staticmethod | classmethod)
        return _bind(parameters, 1 if takes_self else 0, {}), returns
    is_declared = inspect.isroutine(target) or isinstance(getattr(target, "__signature__", None), inspect.Signature)
    own, returns = _declared(target) if is_declared else _read(target.__call__)
    if hasattr(target, "__wrapped__") and not hasattr(target, "__signature__"):
        inner, inner_returns = _read(target.__wrapped__)
        return _through_wrapper(own, inner), inner_returns if returns is Any else returns
    return own, returns


def _declared(function: Any) -> tuple[list[Parameter], Any]:
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except ValueError:  # It is written in C.
        return _ANYTHING, Any
    hints = typing.get_type_hints(function, include_extras=True) if hasattr(function, "__annotations__") else {}
    parameters = [
        each.replace(annotation=hints.get(name, each.annotation)) for name, each in signature.parameters.items()
    ]
    return parameters, hints.get("return", Any)


def _bind(parameters: list[Parameter], count: int, keywords: Mapping[str, Any]) -> list[Parameter]:
    """What is left once the first `count` positions and these keywords are filled."""
    positional = [each for each in parameters if each.kind in _POSITIONAL]
    kinds = {each.kind for each in parameters}
    if count > len(positional) and Parameter.VAR_POSITIONAL not in kinds:
        raise InvalidMesh("more arguments are bound to it than it takes")
    parameters = parameters[min(count, len(positional)) :]
    nameable = {each.name for each in parameters if each.kind not in (Parameter.POSITIONAL_ONLY, *_VARIADIC)}
    if (unknown := keywords.keys() - nameable) and Parameter.VAR_KEYWORD not in kinds:
        raise InvalidMesh(f"{min(unknown)} is bound to it, but it has no such parameter")
    left, by_name_only = [], False
    for each in parameters:
        if each.name in nameable and each.name in keywords:
            by_name_only |= each.kind is Parameter.POSITIONAL_OR_KEYWORD
        elif by_name_only and each.kind is Parameter.POSITIONAL_OR_KEYWORD:
            left.append(each.replace(kind=Parameter.KEYWORD_ONLY))
        elif not (by_name_only and each.kind is Parameter.VAR_POSITIONAL):
            left.append(each)
    return left


def _through_wrapper(own: list[Parameter], inner: list[Parameter]) -> list[Parameter]:
    """The parameters of a wrapper that takes `own`, around a function that takes `inner`."""
    kinds = {each.kind for each in own}
    named = [each for each in own if each.kind not in _VARIADIC]
    inner_names = {each.name: each for each in inner}
    result, passed_on = [], list(inner)
    for each in named:
        # A wrapper may have its own name for a parameter, or leave out one that it supplies itself.
        match = inner_names.get(each.name)
        if match is None and _is_context(each):
            match = next(filter(_is_context, inner), None)
        elif match is None and each.kind in _POSITIONAL and (len(named) == len(inner) or kinds & set(_VARIADIC)):
            match = next((other for other in passed_on if other.kind in _POSITIONAL), None)
        if match in passed_on:
            passed_on.remove(match)
        if match is None and each.default is not each.empty and not _is_context(each) and kinds & set(_VARIADIC):
            continue  # It is an option of the decorator.
        if match is not None and each.annotation is each.empty:
            each = each.replace(annotation=BaseContext if _is_context(match) else match.annotation)
        result.append(each)
    for each in passed_on:
        if each.kind in _VARIADIC:
            result += [each] if each.kind in kinds else []
        elif each.kind is not Parameter.POSITIONAL_ONLY and Parameter.VAR_KEYWORD in kinds:
            result.append(each if Parameter.VAR_POSITIONAL in kinds else each.replace(kind=Parameter.KEYWORD_ONLY))
        elif each.kind in _POSITIONAL and Parameter.VAR_POSITIONAL in kinds:
            result = [
                other.replace(kind=Parameter.POSITIONAL_ONLY) if other.kind in _POSITIONAL else other
                for other in [*result, each]
            ]
    return sorted(result, key=lambda each: each.kind)
