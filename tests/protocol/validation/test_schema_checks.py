"""Tests of checking values against JSON Schemas: the verdicts, the messages and the time limit."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from rolemesh_protocol.errors import InvalidInput, TooLarge
from rolemesh_protocol.mesh.checks.schemas import check_schema
from rolemesh_protocol.validation.checker import input_checker

SELF = {"$ref": "#"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}


def refusal(schema, value, **options):
    with pytest.raises(InvalidInput) as caught:
        input_checker(schema, **options)(value)
    return str(caught.value)


def nested(depth, value):
    for _ in range(depth):
        value = {"a": value}
    return value


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"multipleOf": 0.01}, [cents / 100 for cents in range(1900, 2000)], [19.995]),
        ({"maximum": 2**70}, [2**70], [2**70 + 1]),
        ({"pattern": r"^\p{L}+$"}, ["Zoë", "世界"], ["a1"]),
        ({"pattern": r"^\w[\w -]*$"}, ["José Li-Wu", "世界"], ["a.b"]),
        ({"pattern": r"^(?<year>\d{4})$"}, ["2026"], ["26"]),
        ({"pattern": r"^(?=.*\d)(?!.*(.)\1).{3,}\Z"}, ["ab1", 5], ["abc", "aa1"]),
        ({"pattern": "^([A-Za-z]+ ?)*$"}, ["Ann Lee"], ["Wolfeschlegelsteinhausen Bergerdorff the Elder Sr."]),
        ({"format": "date"}, ["2026-12-31"], ["31.12.2026", "2026-02-30", "12/31/2026", ""]),
        ({"format": "date-time"}, ["2026-12-31T10:00:00+01:00", "2026-12-31 10:00:00.5"], ["2026-12-31", "noon"]),
        ({"format": "date-time"}, ["2026-12-31T10:00+01:00", "2026-12-31T10:00:00+0100"], ["2026-12-31T10:00+2500"]),
        ({"pattern": r"^\<a\>$"}, ["<a>"], ["a"]),
        ({"format": "time"}, ["10:00", "10:00:00Z"], ["25:00", "10 am"]),
        ({"format": "duration"}, ["PT1.5S", "P1Y35D"], ["P", "90m"]),
        ({"format": "email"}, ["ann@example.com", "zoë@example.com"], ["ann", "ann at example.com"]),
        ({"format": "uri"}, ["https://example.com/世界"], ["example"]),
        ({"format": "our-own"}, ["anything"], []),
        ({"maxLength": 1, "pattern": "^.$"}, ["\ud83d"], ["\ud83dx"]),
        ({"enum": ["\ud83d"]}, ["\ud83d"], ["\ud83e"]),
        ({"uniqueItems": True}, [["\ud83d", "\ud83e"], [1, True]], [["\ud83d", "\ud83d"], [1, 1.0]]),
        ({"additionalProperties": {"type": "integer"}}, [{"\ud83d": 1}], [{"\ud83d": "\ud83d"}]),
        ({"properties": {"pattern": {"const": {"$ref": "#"}}}}, [{"pattern": SELF}], [{"pattern": {}}]),
        ({"items": {"minimum": 1}, "properties": {"a": {"$ref": "#/items"}}}, [{"a": 1}], [{"a": 0}, [0]]),
        ({**DRAFT_7, "items": [{"type": "string"}]}, [["a", 1]], [[1]]),
        ({"$schema": "urn:example:unknown", "type": "string"}, ["a"], [1]),
        (
            {"$defs": {"a": {"properties": {"a": {}}}}, "$ref": "#/$defs/a", "unevaluatedProperties": False},
            [{"a": 1}],
            [{"b": 1}],
        ),
    ],
)
def test_accepts_and_refuses(schema, good, bad):
    assert not list(check_schema(schema, ("input",)))
    check = input_checker(schema)
    for value in good:
        check(value)
    for value in bad:
        message = refusal(schema, value).encode().decode()
        assert message.startswith("input") and "cannot be checked" not in message and "takes more" not in message


def test_a_refusal_names_the_place_and_the_rule():
    cat = {"type": "object", "properties": {"kind": {"const": "cat"}, "born": {"format": "date"}}}
    dog = {"type": "object", "properties": {"kind": {"const": "dog"}}, "additionalProperties": False}
    pets = {"type": "array", "items": {"oneOf": [{"$ref": "#/$defs/a~1cat"}, dog]}}
    schema = {"$defs": {"a/cat": cat}, "properties": {"my pets": {"anyOf": [pets, {"type": "null"}]}}}
    assert refusal(schema, {"my pets": [{"kind": "dog"}, {"kind": "cat", "born": "31.12.2026"}]}) == (
        "input.my pets[1].born: \"31.12.2026\" does not have the format 'date'. Write it like 2026-12-31"
    )
    assert refusal(schema, {"my pets": [{"kind": "dog", "age": 1}]}) == (
        "input.my pets[0].age: the schema does not allow it"
    )
    assert refusal(schema, {"my pets": 1}) == "input.my pets: 1 does not satisfy the schema's anyOf"


def test_values_that_would_take_quadratic_or_exponential_time_get_a_verdict():
    for items in ([{"id": number} for number in range(20_000)], [10**30 + number for number in range(20_000)]):
        input_checker({"uniqueItems": True})(items)
        assert "non-unique" in refusal({"uniqueItems": True}, [*items, items[7]])
    branches = [{"type": "object", "properties": {"a": SELF}}, {"type": "object", "additionalProperties": SELF}]
    assert "anyOf" in refusal({"anyOf": branches}, nested(90, 1))
    assert "input[0]: 1 is not of" in refusal({"anyOf": [{"items": {"type": "string"}}]}, [1] * 500_000)


@pytest.mark.parametrize(("keyword", "value"), [("allOf", 1), ("anyOf", "a")])
def test_references_that_double_the_work_at_each_level_end_in_a_refusal(keyword, value):
    levels = {f"n{level}": {keyword: [{"$ref": f"#/$defs/n{level - 1}"}] * 2} for level in range(1, 50)}
    last = {"$ref": "#/$defs/n49"}
    schema = {"$defs": {"n0": {"type": "integer"}, **levels}, "oneOf": [last, last]}
    assert "schema" in refusal(schema, value, max_seconds=0.05)


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"pattern": r"(?=.*\d)[ab][xy]"}, "a" * 200_000),
        ({"not": {"pattern": "^(?!x)(a|aa)+$"}}, "a" * 100 + "."),
        ({"items": {"not": {"multipleOf": 0.01}}}, [1.234e-300] * 500_000),
    ],
    ids=["lookahead", "backtracking", "numbers"],
)
def test_a_check_that_runs_too_long_is_stopped(schema, value):
    with pytest.raises(TooLarge, match="to check against its schema"):
        input_checker(schema, max_seconds=0.05)(value)


def test_no_reference_is_fetched(tmp_path):
    requests = []

    class Recorder(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(404)

    (tmp_path / "any.json").write_text(json.dumps({}))
    with HTTPServer(("127.0.0.1", 0), Recorder) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/any.json"
        for target in (url, f"{url}#/$defs/a", (tmp_path / "any.json").as_uri()):
            for schema in ({"$ref": target}, {"not": {"$dynamicRef": target}}):
                assert "schema" in refusal(schema, 1)
                assert ["Nothing is fetched" in each.fix for each in check_schema(schema, ("input",))] == [True]
        assert "not of type" in refusal({"$schema": url, "type": "string"}, 1)
        assert "not in it" in refusal({"$id": url, "$ref": "other.json"}, 1)
        server.shutdown()
    assert not requests


@pytest.mark.parametrize(
    ("schema", "place", "fix"),
    [
        ({"properties": {"a": {"type": "strng"}}}, ("properties", "a", "type"), "Did you mean 'string'?"),
        ({"properties": {"a": {"pattern": "("}}}, ("properties", "a", "pattern"), "Write a schema"),
        ({"patternProperties": {"^(?!x)": {"type": "string"}}}, ("patternProperties", "^(?!x)"), "no lookaround"),
        ({"items": {"$ref": "#/$defs/gone"}}, ("items", "$ref"), "Nothing is fetched"),
        ({"items": {"$ref": "other.json"}}, ("items", "$ref"), "Nothing is fetched"),
    ],
)
def test_a_mistake_in_a_schema_is_located(schema, place, fix):
    [mistake] = check_schema(schema, ())
    assert mistake.path == place and fix in mistake.fix
