"""Tests of the `merge` filter."""

from typing import Any

import pytest

from rolemesh_protocol.errors import ExpressionError
from rolemesh_protocol.expressions import Template


def merge(parts: Any, options: str = "") -> Any:
    return Template(f"{{{{ input | merge({options}) }}}}").render({"input": parts})


def user(*fields: tuple[str, str]) -> dict[str, Any]:
    return {"entities": [{"name": "User", "fields": [{"name": name, "type": kind} for name, kind in fields]}]}


def test_merges_deeply_in_order_and_leaves_the_parts_alone() -> None:
    parts = [user(("id", "int")), user(("mail", "str"), ("id", "int"))]
    assert merge(parts) == {"value": user(("id", "int"), ("mail", "str")), "clashes": []}
    assert parts[0] == user(("id", "int"))


def test_joins_lists_without_repeats() -> None:
    merged = merge([[1, {"a": 1, "b": 2}], [1.0, True, "1", {"b": 2, "a": 1}]])
    assert merged["value"] == [1, {"a": 1, "b": 2}, True, "1"]


def test_reports_clashes_with_their_parts() -> None:
    parts = {"data": user(("id", "int")) | {"on": 1}, "api": user(("id", "str")) | {"on": True}}
    merged = merge(parts, "clashes='report'")
    assert merged["value"] == parts["data"]
    assert [(clash["path"], clash["kind"]) for clash in merged["clashes"]] == [
        ("entities[User].fields[id].type", "name"),
        ("on", "type"),
    ]
    assert merged["clashes"][0]["values"] == [{"part": "data", "value": "int"}, {"part": "api", "value": "str"}]


def test_each_list_may_have_its_own_identifying_fields() -> None:
    one = {"api": [{"method": "GET", "path": "/a", "auth": True}], "errors": [{"code": 1, "text": "x"}]}
    two = {"api": [{"method": "PUT", "path": "/a", "auth": False}], "errors": [{"code": 1, "text": "y"}]}
    merged = merge([one, two], "by={'api': ['method', 'path'], 'errors': 'code'}, clashes='report'")
    assert merged["value"]["api"] == one["api"] + two["api"]
    assert [clash["path"] for clash in merged["clashes"]] == ["errors[1].text"]


@pytest.mark.parametrize(
    ("parts", "options", "expected"),
    [
        ([user(("id", "int")), user(("id", "str"))], "", 'fields[id].type is "int" in part 0 and "str" in part 1'),
        ({"a": {}, "b": None}, "", "is an object in part a and null in part b"),
        ([dict.fromkeys("abcdefg", 1), dict.fromkeys("abcdefg", 2)], "", "and 2 more. Make the parts agree"),
        ([user(), user()], "by='nmae'", "with no 'nmae' (it has name, fields)"),
        ([], "by=3", "names of fields"),
        ([], "clashes='ignore'", "clashes='report'"),
        ("text", "", "expected a list of parts"),
    ],
)
def test_fails_and_says_why(parts: Any, options: str, expected: str) -> None:
    with pytest.raises(ExpressionError) as caught:
        merge(parts, options)
    assert expected in str(caught.value)
