"""Import a role's handler, and read its contract from its type hints."""

import importlib
import inspect
import sys
import traceback
import typing
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Any

from rolemesh_agents.functions.signature import OneValueCall, Signature
from rolemesh_agents.roles.context import Context
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.conversion.declared_type import DeclaredType
from rolemesh_protocol.errors import InvalidMesh
from rolemesh_protocol.messages.result import Result
from rolemesh_protocol.runs.records import RoleContract
from rolemesh_protocol.wording import suggestion


def import_object(reference: str, folder: Path) -> Any:
    """What `module:name` names, looking beside mesh.yaml first."""
    module_name, _, name = reference.partition(":")
    if sys.path[:1] != [str(folder)]:
        sys.path.insert(0, str(folder))
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if f"{module_name}.".startswith(f"{error.name}."):
            nearby = suggestion(module_name, [path.stem for path in folder.glob("*.py")])
            raise InvalidMesh(f"there is no module {module_name} in {folder}. {nearby}".strip()) from None
        raise InvalidMesh(f"{describe_error(error, folder)}. Install it where the worker runs") from None
    except (Exception, SystemExit) as error:  # noqa: BLE001 - importing runs the user's code
        raise InvalidMesh(f"importing {module_name} failed: {describe_error(error, folder)}") from None
    found: Any = module
    for part in name.split("."):
        if not hasattr(found, part):
            own = folder / f"{module_name}.py"
            if own.exists() and getattr(module, "__file__", None) != str(own):
                raise InvalidMesh(f"{own.name} has the name of another module that Python loads first. Rename it")
            nearby = suggestion(part, [known for known in dir(found) if not known.startswith("_")])
            raise InvalidMesh(f"{module_name} has no {name}. {nearby}".strip())
        found = getattr(found, part)
    return found


def describe_error(error: BaseException, folder: Path) -> str:
    """An error in the user's code on one line, with the last place in their files that it passed."""
    places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    text = str(error)
    if isinstance(error, SyntaxError) and error.filename:
        places, text = [*places, (error.filename, error.lineno)], error.msg
    own = [f"{Path(file).relative_to(folder)}:{line}: " for file, line in places if _is_own(file, folder)]
    return f"{own[-1] if own else ''}{type(error).__name__}: {text}"


def _is_own(file: str, folder: Path) -> bool:
    return Path(file).is_relative_to(folder) and "site-packages" not in Path(file).parts


def code_digest(module_name: str, folder: Path) -> list[str]:
    """Of the handler's module, and of every module beside mesh.yaml that has been imported."""
    prefix = f"{folder}/"
    files = {
        file
        for name, module in list(sys.modules.items())
        if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str)
        and (name == module_name or (file.startswith(prefix) and _is_own(file, folder)))
    }
    return sorted(jsonvalue.digest(path.read_bytes()) for path in map(Path, files) if path.is_file())


def contract_of(definition: Any, takes: DeclaredType, gives: DeclaredType) -> RoleContract:
    schemas = {"input_schema": takes.schema, "output_schema": gives.schema_for("serialization")}
    return RoleContract.model_validate({"revision": jsonvalue.fingerprint([definition, schemas])[:16], **schemas})


RoleFunction = Callable[[Any, Context], Any]


class RoleImplementation(typing.Protocol):
    """What does a role's work: a handler, or a model."""

    input: DeclaredType
    output: DeclaredType
    """What the call's return value is checked against."""
    declared_output: DeclaredType
    contract: RoleContract
    is_async: bool
    needs_context: bool

    async def build(self, resources: AsyncExitStack) -> RoleFunction: ...

    @staticmethod
    def result_of(output: Any) -> Result[Any]:
        """The result for an output that a guard has rewritten."""


def _output_hint(hint: Any) -> Any:
    """`Result[T]` and `T | Result[T]` both promise T."""
    if hint is Result or typing.get_origin(hint) is Result:
        return next(iter(typing.get_args(hint)), Any)
    if typing.get_origin(hint) in (typing.Union, type(int | str)):
        return typing.Union[tuple(map(_output_hint, typing.get_args(hint)))]  # noqa: UP007
    return hint


class Handler:
    def __init__(self, reference: str, folder: Path, stand_in: Any = None, definition: Any = None) -> None:
        """`definition` is what else decides its results."""
        self._folder = folder
        self._target = import_object(reference, folder) if stand_in is None else stand_in
        signature = Signature.of(self._target)
        self._call = OneValueCall(signature, "handler")
        self.input = DeclaredType.of(self._call.hint, "input")
        self.output = self.declared_output = DeclaredType.of(_output_hint(signature.returns), "output")
        self.is_async, self.needs_context = signature.is_async, signature.context is not None
        code = code_digest(reference.partition(":")[0], folder)
        self.contract = contract_of([reference, code, definition], self.input, self.output)

    @staticmethod
    def result_of(output: Any) -> Result[Any]:
        return Result(output)

    async def build(self, resources: AsyncExitStack) -> RoleFunction:
        """The function to call with an input and a context. A class is made, and entered, once."""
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
        return partial(self._call, target)
