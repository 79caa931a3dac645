"""This module imports the objects that mesh.yaml names, and writes the error messages for a role that fails to load."""

import importlib
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import Any

from rolemesh_protocol import jsonvalue
from rolemesh_protocol.errors import InvalidMesh
from rolemesh_protocol.mesh.model import Model, Tool
from rolemesh_protocol.mesh.parsing.parser import MeshDocument
from rolemesh_protocol.wording import suggestion

_PYTHON = Path(traceback.__file__).parent
_OWN_PACKAGES = ("rolemesh", "rolemesh_agents", "rolemesh_broker", "rolemesh_orchestrator", "rolemesh_protocol")
_last_library = ""
"""The name of the last module that was loaded before any of the user's, if that is known."""


def import_object(reference: str, folder: Path) -> Any:
    """Import what `module:name` refers to, looking beside mesh.yaml first. Raises InvalidMesh."""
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
    """Describe an error in the user's code on one line, with the last line of their own files that it passed."""
    places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    text = str(error)
    if isinstance(error, SyntaxError) and error.filename:
        places.append((error.filename, error.lineno))
        text = error.msg
    own = [f"{Path(file).relative_to(folder)}:{line}: " for file, line in places if _is_users_file(file, folder)]
    return f"{own[-1] if own else ''}{type(error).__name__}: {text}"


def _is_users_file(file: str, folder: Path) -> bool:
    """The folder may also hold Python itself, or a virtual environment."""
    path = Path(file)
    return path.is_relative_to(folder) and not path.is_relative_to(_PYTHON) and "site-packages" not in path.parts


def skip_loaded_modules() -> None:
    """Tell `code_digest` that no module so far is the user's. In a fork, looking at each would copy its memory."""
    global _last_library
    _last_library = next(reversed(sys.modules))


def code_digest(module_name: str, folder: Path) -> list[str]:
    """The digests of the handler's module, and of every module beside mesh.yaml that has been imported."""
    prefix = f"{folder}/"
    names = [module_name, *takewhile(_last_library.__ne__, reversed(sys.modules))]
    files = {
        file
        for name in names
        if isinstance(file := getattr(sys.modules.get(name), "__dict__", {}).get("__file__"), str)
        and name.partition(".")[0] not in _OWN_PACKAGES
        and (name == module_name or (file.startswith(prefix) and _is_users_file(file, folder)))
    }
    return sorted(jsonvalue.digest(path.read_bytes()) for path in map(Path, files) if path.is_file())


@contextmanager
def locating_errors(document: MeshDocument, scrub: Callable[[str], str], what: str, *path: str) -> Iterator[None]:
    """Prefix an InvalidMesh that is raised in this block with `what`, and with the line of `path` in mesh.yaml."""
    try:
        yield
    except InvalidMesh as error:
        raise InvalidMesh(scrub(f"{document.locate(*path)}: {what}: {error}")) from None


def require_variables(document: MeshDocument, section: str, name: str, spec: Model | Tool) -> None:
    """Raise if a model or tool, or one of its limits, uses an environment variable that is not set."""
    document.require(section, name)
    for use in spec.limit_uses:
        document.require("limits", use.name)
