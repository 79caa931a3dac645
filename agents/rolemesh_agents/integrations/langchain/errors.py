"""This module records the exception that a tool raised, and rebuilds it.

Middleware chooses what to do by an exception's class, and may tell the model its text. So the first attempt gets the
rebuilt exception too, and every attempt takes the same path.
"""

import traceback
from contextlib import suppress
from typing import Any

from pydantic import ValidationError
from pydantic_core import InitErrorDetails, PydanticCustomError

from rolemesh_agents.integrations.langchain.results import class_name, loaded_class
from rolemesh_agents.tools.gateway import FrameworkError


def recorded(error: Exception, notes: dict[str, str]) -> FrameworkError:
    details: dict[str, Any] = {
        "name": type(error).__name__,
        "classes": [class_name(cls) for cls in type(error).__mro__],
        "attributes": {name: value for name, value in vars(error).items() if isinstance(value, str | int | None)},
        "traceback": "".join(traceback.format_exception(error)),
    }
    if isinstance(error, ValidationError):
        details["title"] = error.title
        details["problems"] = [[each["type"], list(each["loc"]), each["msg"]] for each in error.errors()]
    return FrameworkError(str(error), details | notes)


def rebuilt(error: FrameworkError) -> Exception:
    """The exception has the first one's class as its base, and the text that the role's guards have passed."""
    details = error.details
    text = str(error)
    if "problems" in details:
        shown = [("value_error", ["error"], text)] if error.is_rewritten else details["problems"]
        problems = [
            InitErrorDetails(type=PydanticCustomError(kind, message), loc=tuple(place), input=None)
            for kind, place, message in shown
        ]
        return ValidationError.from_exception_data(details["title"], problems, hide_input=True)
    members = {"__init__": BaseException.__init__, "__str__": lambda _: text, "__repr__": BaseException.__repr__}
    result = Exception(text)
    for base in filter(None, map(loaded_class, details["classes"])):
        with suppress(TypeError):  # Some classes allow no subclass, or need more arguments.
            if issubclass(base, Exception):
                result = type(details["name"], (base,), members)(text)
                break
    vars(result).update(details["attributes"])
    result.add_note(f"The tool raised:\n{details['traceback']}")
    return result
