"""This module reads from the model's annotations which types each place in mesh.yaml accepts."""

from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from rolemesh_protocol.key_paths import KeyPath
from rolemesh_protocol.mesh.model import Mesh, Section
from rolemesh_protocol.wording import alternatives, suggestion

_WORDS = {str: "text", int: "a whole number", float: "a number", bool: "true, false", dict: "an object"}


@dataclass(frozen=True)
class FieldType:
    """A field type describes the values that one place in mesh.yaml accepts."""

    options: tuple[Any, ...]
    """The accepted types, apart from null. It is empty under a key that the model does not know."""
    has_default: bool = False
    default: Any = None

    def section(self, value: Any) -> type[Section] | None:
        """Return the section that this value was most likely meant to be."""
        sections = [each for each in self.options if _is_section(each)]
        if not sections or not isinstance(value, dict):
            return None
        if len(sections) == 1:
            return sections[0]  # type: ignore[no-any-return]
        likeness = {each: sum(bool(suggestion(key, each.model_fields)) for key in value) for each in sections}
        return max(sections, key=likeness.__getitem__) if any(likeness.values()) else None

    def child(self, value: Any, key: str | int) -> "FieldType":
        """Return the field type of `value[key]`."""
        if Any in self.options:
            return self
        if section := self.section(value):
            field = section.model_fields.get(str(key))
            return (
                FieldType(_options(field.annotation), not field.is_required(), field.default)
                if field
                else FieldType(())
            )
        for option in self.options:
            if get_origin(option) is dict and isinstance(value, dict):
                return FieldType(_options(get_args(option)[1]))
            if get_origin(option) in (list, tuple) and isinstance(value, list):
                return FieldType(_options(get_args(option)[0]))
        return FieldType(())

    @property
    def literals(self) -> list[Any]:
        return [each for option in self.options if get_origin(option) is Literal for each in get_args(option)]

    @property
    def takes_list(self) -> bool:
        return any(get_origin(option) in (list, tuple) for option in self.options)

    @property
    def takes_scalar(self) -> bool:
        return bool(self.literals) or any(each in self.options for each in (str, int, float, bool, Any))

    @property
    def takes_boolean(self) -> bool:
        return bool in self.options or any(isinstance(each, bool) for each in self.literals)

    def describe(self) -> str:
        words = [str(each).lower() for each in self.literals]
        for option in self.options:
            if _is_section(option):
                keys = [f"{key}: ..." for key, field in option.model_fields.items() if field.is_required()]
                words.append("{" + ", ".join(keys) + "}" if keys else "an object")
            elif get_origin(option) is not Literal:
                words.append(_WORDS.get(get_origin(option) or option, "a list"))
        return alternatives(words) if len(words) > 1 else words[0]


ROOT = FieldType((Mesh,))


def field_type_at(data: Any, path: KeyPath) -> FieldType:
    expected = ROOT
    for key in path:
        expected, data = expected.child(data, key), data[key]
    return expected


def _is_section(option: Any) -> bool:
    return get_origin(option) is None and isinstance(option, type) and issubclass(option, Section)


def _options(annotation: Any) -> tuple[Any, ...]:
    if get_origin(annotation) is Annotated:
        return _options(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return tuple(each for member in get_args(annotation) for each in _options(member))
    return () if annotation is NoneType else (annotation,)
