"""This module splits each row of a file into the workflow's input and the labels, which the workflow must not see."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from rolemesh.rows import Row, read_rows
from rolemesh.rows.schema import Column, RowSchema
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.errors import InvalidInput
from rolemesh_protocol.mesh.graph import dependencies
from rolemesh_protocol.mesh.model import Mesh
from rolemesh_protocol.wording import listing, suggest_or_list

WHOLE = "."
"""The field that stands for the whole output."""


@dataclass(frozen=True)
class Case:
    """One input with the output that is expected for it."""

    key: str
    """The input's digest with the number of its occurrence in the file. This finds the case in a baseline."""
    row: Row
    """The row's value is the input alone, without the labels."""
    expected: dict[str, Any]
    """The label for each field of the output."""

    @property
    def labels(self) -> Any:
        """The labels as a scorer or judge gets them. A label for the whole output stands alone."""
        return self.expected[WHOLE] if list(self.expected) == [WHOLE] else self.expected


def _output_fields(mesh: Mesh, workflow: str) -> list[str]:
    """Return the names of the output's fields. None are known if the output is a single expression."""
    output = mesh.workflows[workflow].output
    if output is None:
        steps = mesh.workflows[workflow].steps
        needed = {need for name, step in steps.items() for need in dependencies(step, name)}
        return [name for name in steps if name not in needed]
    return list(output) if isinstance(output, dict) else []


def _has_field(fields: list[str], field: str) -> bool:
    return not fields or field == WHOLE or field in fields or field.partition(".")[0] in fields


def _columns(options: Sequence[str], fields: list[str], shape: RowSchema) -> dict[str, str]:
    """Return the column that `--expect` names for each field."""
    columns: dict[str, str] = {}
    for option in options:
        field, equals, column = (part.strip() for part in option.partition("="))
        if not field or (equals and not column) or field in columns:
            raise InvalidInput(f"--expect {option}: give each field once, as FIELD=COLUMN")
        if not _has_field(fields, field):
            advice = suggest_or_list(field, fields)
            raise InvalidInput(f"--expect {option}: the output has no field {field!r}. {advice}")
        columns[field] = shape.column_name(column or field)
        if columns[field] in shape.required:
            raise InvalidInput(f"--expect {option}: the workflow needs {columns[field]!r} as input, so it is no label")
    return columns


def _read(path: Path, schema: dict[str, Any], labels: Sequence[str], encoding: str, sheet: str | None) -> list[Row]:
    """A table's labels are read as text, because their type is known only once there is an output."""
    read = partial(read_rows, path, encoding=encoding, sheet=sheet)
    as_text = {label: {"type": "string"} for label in labels}
    try:
        return read(schema | {"properties": as_text | schema.get("properties", {})})
    except InvalidInput:
        if path.is_file():  # A table with the columns `input` and `expected` lacks those that the schema requires.
            with suppress(InvalidInput):
                return read({"required": ["input", "expected"], "properties": as_text | {"input": schema}})
        raise


def _split(value: Any, columns: Mapping[str, str], hidden: set[str], shape: RowSchema) -> tuple[Any, dict[str, Any]]:
    """Split a row into its input and its labels. The `hidden` columns are kept out of the input."""
    if not isinstance(value, dict):
        return value, {}
    spelling = RowSchema(frozenset(), dict.fromkeys(hidden, Column()), ())
    labels = {spelling.column_name(name): cell for name, cell in value.items()}
    given: Any = {name: cell for name, cell in value.items() if spelling.column_name(name) not in hidden}
    expected = {field: labels[column] for field, column in columns.items() if column in labels}
    if "input" in value and "input" not in shape.columns and ("expected" in labels or len(given) == 1):
        given = value["input"]
    if "expected" in labels and "expected" in hidden and "expected" not in columns.values():
        whole = labels["expected"]
        if isinstance(whole, str) and whole.lstrip().startswith("{"):
            with suppress(InvalidInput):
                whole = jsonvalue.loads(whole)
        expected = (whole if isinstance(whole, dict) and whole else {WHOLE: whole}) | expected
    return given, {field: label for field, label in expected.items() if not isinstance(label, str) or label.strip()}


def read_cases(
    path: Path,
    mesh: Mesh,
    workflows: Sequence[str],
    expect: Sequence[str],
    *,
    need_labels: bool,
    encoding: str = "utf-8",
    sheet: str | None = None,
) -> dict[str, list[Case]]:
    """Read the cases for each workflow, by its own input schema. All get the same labels, and none sees a label."""
    schemas = {name: mesh.workflows[name].input or {} for name in workflows}
    shapes = {name: RowSchema.of(schema) for name, schema in schemas.items()}
    outputs = {name: _output_fields(mesh, name) for name in workflows}
    inputs = {column for shape in shapes.values() for column in shape.columns}
    fields = list(dict.fromkeys(field for each in outputs.values() for field in each))
    known = fields if all(outputs.values()) else []
    named = {name: _columns(expect, known, shapes[name]) for name in workflows}
    same_named = {name: name for name in fields if name not in inputs}
    cases = {}
    for name in workflows:
        hidden = {*named[name].values(), *same_named, *({"expected"} - inputs)}
        rows = _read(path, schemas[name], sorted(hidden), encoding, sheet)
        split = partial(_split, columns=named[name] or same_named, hidden=hidden, shape=shapes[name])
        cases[name] = _cases_of(rows, split, need_labels)
        _check_labels(path, rows, cases[name], named[name], fields, need_labels)
        labelled = {field for case in cases[name] for field in case.expected}
        lacking = sorted(field for field in labelled if not _has_field(outputs[name], field))
        if lacking and need_labels and len(workflows) > 1:
            raise InvalidInput(
                f"{path} labels the field {lacking[0]!r}, which the output of {name} lacks. "
                "Choose fields that both workflows have with --expect"
            )
    return cases


def _cases_of(rows: list[Row], split: Callable[[Any], tuple[Any, dict[str, Any]]], need_labels: bool) -> list[Case]:
    """A row that cannot be used stays in the list with an error, so that it counts as wrong."""
    cases = []
    seen: Counter[str] = Counter()
    for row in rows:
        given, expected = split(row.value)
        error = row.error
        if need_labels and not expected and not error:
            error = InvalidInput(f"line {row.line}: the case has no label")
        digest = jsonvalue.fingerprint(given)
        seen[digest] += 1
        cases.append(Case(f"{digest}:{seen[digest]}", replace(row, value=given, error=error), expected))
    return cases


def _check_labels(
    path: Path, rows: list[Row], cases: list[Case], named: dict[str, str], fields: list[str], need_labels: bool
) -> None:
    """Refuse a file that has no usable row, or lacks labels that are needed."""
    present = list({name: None for row in rows if isinstance(row.value, dict) for name in row.value})
    if all(row.error for row in rows):
        raise InvalidInput(f"{path}: no case can be read. {rows[0].error}")
    labelled = {field for case in cases for field in case.expected}
    if missing := [column for field, column in named.items() if field not in labelled]:
        raise InvalidInput(f"{path} has no labels in a column {missing[0]!r}. Its columns are: {listing(present)}")
    if need_labels and not labelled:
        known = f", and the output has {listing(fields)}" if fields else ""
        raise InvalidInput(
            f"{path} has no labels. Its columns are {listing(present) or 'none'}{known}. "
            "Pair them with --expect FIELD=COLUMN, or give --scorer or --judge"
        )
