"""This module generates the JSON Schema of mesh.yaml, which editors use for completion and hints.

To regenerate it: python -m rolemesh_protocol.mesh.parsing.editor_schema > docs/mesh.schema.json
"""

import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from rolemesh_protocol.mesh.model import Mesh
from rolemesh_protocol.mesh.parsing.variables import LITERAL_SECTIONS

_VARIABLE = {
    "description": "${NAME} or ${NAME:-default}, from the environment.",
    "type": "string",
    "pattern": r"\$\{[A-Za-z_][A-Za-z0-9_]*(:-[^}]*)?\}",
}


class _ForEditors(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def dict_schema(self, schema: Any) -> dict[str, Any]:
        """Pydantic's `patternProperties` would let an entry with a bad name through unchecked."""
        result = super().dict_schema(schema)
        for pattern, entry in result.pop("patternProperties", {}).items():
            result["propertyNames"] = {**result.get("propertyNames", {}), "pattern": pattern}
            result["additionalProperties"] = entry
        return result


def mesh_schema() -> dict[str, Any]:
    schema = Mesh.model_json_schema(schema_generator=_ForEditors)
    unvisited = dict(schema["$defs"])
    for key, part in schema["properties"].items():
        if key not in LITERAL_SECTIONS:
            _allow_variables(part, unvisited)
    schema["$defs"]["Variable"] = dict(_VARIABLE)
    return {"$schema": _ForEditors.schema_dialect, **schema}


def _allow_variables(part: dict[str, Any], unvisited: dict[str, Any]) -> None:
    """Let a variable stand for each single value in this part of the schema."""
    options = part.get("anyOf", [part])
    for option in options:
        inner = [option.get("items"), option.get("additionalProperties")]
        inner += unvisited.pop(option.get("$ref", "").rpartition("/")[2], {}).get("properties", {}).values()
        for each in inner:
            if isinstance(each, dict):
                _allow_variables(each, unvisited)
    if any(map(_refuses_variables, options)):
        if "anyOf" not in part:
            part["anyOf"] = [{key: part.pop(key) for key in list(part) if key not in ("description", "default")}]
        part["anyOf"].append({"$ref": "#/$defs/Variable"})


def _refuses_variables(option: dict[str, Any]) -> bool:
    return option.get("type") in ("integer", "number", "boolean") or "pattern" in option or "enum" in option


if __name__ == "__main__":
    print(json.dumps(mesh_schema(), indent=2))
