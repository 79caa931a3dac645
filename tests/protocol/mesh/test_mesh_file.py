"""Tests of reading mesh.yaml: its syntax, variables, graph and editor schema."""

import json
import random
import subprocess
import sys
import traceback
from pathlib import Path
from typing import Any

import jsonschema_rs
import pytest

from rolemesh_protocol.errors import InvalidInput, InvalidMesh, NotFound
from rolemesh_protocol.key_paths import value_at, walk
from rolemesh_protocol.mesh.graph import dependencies
from rolemesh_protocol.mesh.mermaid import mermaid
from rolemesh_protocol.mesh.parsing.editor_schema import mesh_schema
from rolemesh_protocol.mesh.parsing.parser import MeshDocument, parse_mesh
from rolemesh_protocol.mesh.parsing.yaml_reader import read_yaml
from rolemesh_protocol.validation.checker import input_checker

SAMPLE = """\
name: ${MESH:-support}
limits:
  provider: {tokens_per_minute: "${TPM:-1000}"}
roles:
  writer: &usual
    handler: roles:write
    timeout: 1m30s
    concurrency: ${SLOTS:-8}
    breaker: ${BREAKER:-false}
    limits:
      - {name: provider, key: "{{ input.user }}", tokens: "${TOKENS:-50}"}
  checker:
    <<: *usual
    handler: roles:check
    description: Costs $${PRICE}
workflows:
  answer:
    input:
      required: [rows]
      properties: {$ref: {$ref: "#/$defs/text"}}
      $defs: {text: {type: string}}
    steps:
      graph:
        value: {day: 2024-01-31, 200: no, home: "${HOME}", id: 130775545883395173, rate: 1.5}
      each:
        role: writer
        for_each: "{{ input.rows }}"
        when: >
          {{ steps.graph.output.day < "2030" }}
        input: "{{ index }}: {{ item }}"
        on_error: {use: "{{ error.code }} {{ item }}"}
        max_failures: 2
        undo: {role: checker, input: "{{ [output, item, steps.each.status] }}"}
      end:
        workflow: answer
        needs: [each]
        input: null
        on_error: {role: checker}
"""


def parse(text: str = SAMPLE, **environ: str) -> MeshDocument:
    return parse_mesh(text, filename="mesh.yaml", environ=environ)


def test_values_are_plain_and_as_written() -> None:
    value = parse(HOME="/home").mesh.workflows["answer"].steps["graph"].value
    assert value == {
        "day": "2024-01-31",
        "200": "no",
        "home": "${HOME}",
        "id": 130775545883395173,
        "rate": 1.5,
    }
    assert {type(each) for _, each in walk(value)} == {dict, str, int, float}


def test_a_written_null_differs_from_an_absent_key() -> None:
    steps = parse().mesh.workflows["answer"].steps
    assert (steps["end"].has("input"), steps["graph"].has("input")) == (True, False)


def test_merged_keys_yield_to_written_ones() -> None:
    checker = parse().mesh.roles["checker"]
    assert (checker.handler, checker.timeout, checker.description) == ("roles:check", 90, "Costs ${PRICE}")


def test_locates_a_key_or_what_holds_it() -> None:
    document = parse()
    assert document.locate("roles", "checker", "handler") == "mesh.yaml:14"
    assert document.locate("roles", "checker", "timeout") == "mesh.yaml:7"
    assert document.locate("roles", "checker", "retries") == "mesh.yaml:12"


def test_windows_line_ends_change_nothing() -> None:
    assert parse(SAMPLE.replace("\n", "\r\n")) == parse()


def test_variables_take_the_type_of_their_key() -> None:
    mesh = parse(MESH="live", SLOTS="3", TOKENS="7", TPM="").mesh
    writer = mesh.roles["writer"]
    assert (mesh.name, writer.concurrency, writer.breaker, writer.limit_uses[0].tokens) == (
        "live",
        3,
        False,
        7,
    )
    assert mesh.limits["provider"].tokens_per_minute == 1000


UNSET = """\
name: ${NAME}
limits:
  api: {tokens_per_day: "${CAP}"}
roles:
  writer:
    handler: ${HANDLER}
    concurrency: ${SLOTS}
    limits: ["${LIMIT}", {name: api, tokens: "${TOKENS:-5}", key: "${KEY:-k}"}]
"""


def test_an_unset_variable_matters_only_to_the_process_that_uses_it() -> None:
    mesh = parse_mesh(UNSET, filename="m", environ={}, needs=lambda path: False).mesh
    writer = mesh.roles["writer"]
    assert (mesh.name, writer.handler, writer.limits[0]) == ("${NAME}", "${HANDLER}", "${LIMIT}")
    assert (writer.concurrency, writer.has("concurrency")) == (32, False)
    with pytest.raises(InvalidMesh, match=r"^m:7: .* variable SLOTS, which is not set[^\n]*$"):
        parse_mesh(UNSET, filename="m", environ={}, needs=lambda path: path[-1] == "concurrency")


@pytest.mark.parametrize("variable", ["NAME", "CAP", "HANDLER", "SLOTS", "LIMIT", "TOKENS", "KEY"])
@pytest.mark.parametrize("secret", ["{{ hunter2", "{{ hunter2 }}", "{{ 1 | hunter2 }}", "{{ x. hunter2 ! }}"])
def test_a_substituted_value_is_never_echoed(variable: str, secret: str) -> None:
    good = {"NAME": "a", "CAP": "1", "HANDLER": "a:b", "SLOTS": "1", "LIMIT": "api"}
    with pytest.raises(InvalidMesh, match=rf"from \$\{{{variable}") as caught:
        parse(UNSET, **{**good, variable: secret})
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_no_damage_to_a_file_gives_a_traceback() -> None:
    chance = random.Random(1)
    junk = [
        None,
        True,
        -1,
        1.5,
        10**400,
        "",
        "a-b",
        "{{",
        "${X}",
        "[key]",
        [],
        [[]],
        {},
        {"role": {}},
        "\ud83d",
    ]
    original = json.dumps(read_yaml(SAMPLE).data)
    refused = 0
    for _ in range(200):
        data = json.loads(original)
        for _ in range(2):
            path = chance.choice([path for path, _ in walk(data) if path])
            holder, value = value_at(data, path[:-1]), json.loads(json.dumps(chance.choice(junk)))
            if isinstance(value, str) and isinstance(holder, dict) and chance.random() < 0.5:
                holder[value] = holder.pop(path[-1])
            else:
                holder[path[-1]] = value
        try:
            parse(json.dumps(data))
        except InvalidMesh as error:
            assert str(error).startswith("mesh.yaml:1: ")
            refused += 1
    assert refused > 150


def test_jsonschema_is_imported_only_for_an_input_schema() -> None:
    program = (
        "import sys; from rolemesh_protocol.mesh.parsing.parser import parse_mesh;"
        "parse_mesh('{name: a, workflows: {w: {steps: {s: {value: 1}}}}}', filename='m', environ={});"
        "print('jsonschema_rs' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


def test_a_step_depends_on_what_it_needs_or_mentions_but_not_on_itself_through_undo() -> None:
    steps = parse().mesh.workflows["answer"].steps
    found = {name: dependencies(step, name) for name, step in steps.items()}
    assert found == {"graph": set(), "each": {"graph"}, "end": {"each"}}


def test_draws_a_workflow_whose_names_are_mermaid_keywords() -> None:
    assert [line.strip() for line in mermaid(parse().mesh, "answer").splitlines()] == [
        "flowchart TD",
        's0(["graph<br>value"])',
        's1["each<br>role writer<br>for each of input.rows<br>when steps.graph.output.day #60; #34;2030#34;'
        '<br>on error: use a value"]',
        's2[["end<br>workflow answer"]]',
        "s0 -.-> s1",
        's1 -. undo .-> s1_undo["role checker"]',
        "s1 --> s2",
        's2 -. on error .-> s2_fallback["role checker"]',
    ]
    with pytest.raises(NotFound, match="Did you mean 'answer'"):
        mermaid(parse().mesh, "anser")


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({}, "input: 'rows' is a required property"),
        ({"rows": [1, None]}, "input.rows[1]: null is not of type 'integer'"),
        ({"rows": "长" * 100_000}, 'input.rows: "' + "长" * 56 + "... is not of type 'array'"),
        ({"rows": [], "far": 1}, "the input schema refers to 'other.json', which is not in it"),
    ],
    ids=["missing", "nested", "long", "remote"],
)
def test_a_bad_input_is_refused_briefly(value: Any, message: str) -> None:
    properties = {"rows": {"type": "array", "items": {"type": "integer"}}, "far": {"$ref": "other.json"}}
    check = input_checker({"required": ["rows"], "properties": properties})
    check({"rows": [1]})
    with pytest.raises(InvalidInput) as caught:
        check(value)
    assert str(caught.value) == message


def test_the_editor_schema_allows_variables_only_outside_workflows() -> None:
    validator = jsonschema_rs.Draft202012Validator(mesh_schema())
    jsonschema_rs.meta.validate(mesh_schema())
    for text in (SAMPLE, UNSET):
        validator.validate(read_yaml(text).data)
    for old, new in [
        ("max_failures: 2", "max_failures: ${N}"),
        ("${SLOTS:-8}", "many"),
        ("  end:", "  e-d:"),
    ]:
        assert not validator.is_valid(read_yaml(SAMPLE.replace(old, new)).data)


def test_the_published_schema_is_current() -> None:
    published = json.loads((Path(__file__).parents[3] / "docs/mesh.schema.json").read_text())
    assert published == mesh_schema(), (
        "run: python -m rolemesh_protocol.mesh.parsing.editor_schema > docs/mesh.schema.json"
    )
