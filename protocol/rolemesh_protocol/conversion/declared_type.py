"""This module gives Python type hints and JSON Schemas one interface for checking and converting values."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, Literal

from pydantic import PydanticUserError, TypeAdapter

from rolemesh_protocol import jsonvalue
from rolemesh_protocol.conversion import convert
from rolemesh_protocol.conversion.validation_loss import Source
from rolemesh_protocol.errors import InvalidInput, InvalidMesh


@dataclass(frozen=True)
class DeclaredType:
    """This is the type of an input, output or result. With neither a type hint nor a schema, it accepts any JSON."""

    adapter: TypeAdapter[Any] | None = None
    json_schema: dict[str, Any] | None = None
    what: str = field(default="value", compare=False)

    @staticmethod
    def of(declared: Any, what: str) -> "DeclaredType":
        """`declared` is a hint or a schema, and `what` names it in errors. Raises InvalidMesh for an unusable hint."""
        if isinstance(declared, dict):
            return DeclaredType(json_schema=declared, what=what)
        try:
            return _from_hint(declared, what)
        except TypeError:  # A hint that cannot be hashed.
            return _from_hint.__wrapped__(declared, what)

    @cached_property
    def _check(self) -> Callable[[Any], None]:
        from rolemesh_protocol.validation.checker import input_checker

        return input_checker(self.json_schema or {}, self.what)

    def load(self, value: Any, source: Source = "input") -> Any:
        """Convert JSON's types to this type. Raises InvalidInput."""
        if self.json_schema:
            self._check(value)
        return convert.from_json(self.adapter, value, source)

    def accepts(self, value: Any) -> bool:
        try:
            self.load(value)
        except InvalidInput:
            return False
        return True

    def dump(self, value: Any) -> bytes:
        """Encode a value of this type as JSON. Raises InvalidInput."""
        data = convert.to_json(self.adapter, value)
        if self.json_schema:
            self._check(jsonvalue.loads(data))
        return data

    def plain(self, value: Any) -> Any:
        """Convert a value of this type to JSON's types, in a new copy. Raises InvalidInput."""
        return jsonvalue.loads(self.dump(value))

    def masked(self, value: Any) -> Any:
        """A loaded value as JSON, without the secrets and excluded fields that its type keeps from a model."""
        return ANY_JSON.plain(convert.dump(self.adapter, value)[0] if self.adapter else value)

    @cached_property
    def schema(self) -> dict[str, Any]:
        """The JSON Schema of the values that `load` accepts."""
        return self.schema_for("validation")

    def schema_for(self, mode: Literal["validation", "serialization"]) -> dict[str, Any]:
        try:
            return self.adapter.json_schema(mode=mode) if self.adapter else self.json_schema or {}
        except PydanticUserError:
            return {}  # A type that validates need not have a JSON Schema.


ANY_JSON = DeclaredType()


@lru_cache(maxsize=256)
def _from_hint(hint: Any, what: str) -> DeclaredType:
    if hint is Any or hint is object:
        return ANY_JSON
    try:
        adapter: TypeAdapter[Any] = TypeAdapter(hint)
        adapter.rebuild()
    except (PydanticUserError, NameError) as error:
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise InvalidMesh(
            f"the type of its {what} cannot be checked: {cause}. Use a Pydantic model, a dataclass or JSON's types"
        ) from None
    return DeclaredType(adapter, what=what)
