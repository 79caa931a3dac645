"""Tests of expressions: their results, their error messages and the bounds on their cost."""

import copy
import json
import subprocess
import sys
from typing import Any

import jinja2
import pytest

from rolemesh_protocol.errors import ExpressionError, TooLarge
from rolemesh_protocol.expressions import Template

SCOPE: dict[str, Any] = {
    "input": {
        "text": "Héllo <世界>",
        "digits": "123",
        "id": 130775545883395173,
        "nothing": None,
        "sneaky": "{{ 7*7 }}",
        "rows": [{"a": 2, "b": "x"}, {"a": 1}],
        "order": {"items": [1, 2], "keys": "mine"},
    },
    "steps": {"a": {"status": "succeeded", "output": {"x": [1, 2, 3]}}, "off": {"status": "skipped"}},
    "item": {"n": 1},
    "index": 1,
}


def render(source: Any) -> Any:
    return Template(source).render(SCOPE)


def types(value: Any) -> Any:
    if type(value) is dict:
        return {key: types(item) for key, item in value.items()}
    return [types(item) for item in value] if type(value) is list else type(value)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ input.digits }}", "123"),
        ("{{ input.digits | trim }}", "123"),
        ("  {{ input.id }}\n", 130775545883395173),
        ("{{ input.id + 1 }}\n", 130775545883395174),
        ("{{ steps['a'].output.x[index] }}", 2),
        ("{{ steps.a.output.x[-1] }}", 3),
        ("{{ steps.a.output.x[1:] }}", [2, 3]),
        ("{{ index }}{{ index }}", "11"),
        ("{{ input.sneaky }} {{ input.sneaky | trim }}", "{{ 7*7 }} {{ 7*7 }}"),
        ('{"action":{"x":1}} {#top}\r\n', '{"action":{"x":1}} {#top}\r\n'),
        ("{% raw %}{{ x }}{% endraw %}\n", "{{ x }}\n"),
        ({"{{ key }}": ["{{ index }}", 1.5, None]}, {"{{ key }}": [1, 1.5, None]}),
        ("{{ input.order.items }}", [1, 2]),
        ("{{ input.order.items | sum }}", 3),
        ("{{ input.order.keys() }}", ["items", "keys"]),
        ("{{ item.items() }}", [["n", 1]]),
        ("{{ item.get('m', 5) }}", 5),
        ("{{ input.text.lower().split() }}", ["héllo", "<世界>"]),
        ("{{ input.text.startswith(('a', 'H')) }}", True),
        ("{{ [none, true, input.text] }}!", '[null, true, "Héllo <世界>"]!'),
        ("{{ input.nothing }} {{ false }} {{ item }}", 'null false {"n": 1}'),
        ("{{ 'is ' ~ item ~ none }}", 'is {"n": 1}null'),
        ("{{ [item, true] | join(';') }}", '{"n": 1};true'),
        ("{{ input.text | tojson }}", '"Héllo <世界>"'),
        ("{{ item | tojson(indent=1) }}", '{\n "n": 1\n}'),
        ("{{ '<' | e }}", "&lt;"),
        ("{{ '%s %05.1f%%' | format(item, 2) }}", '{"n": 1} 002.0%'),
        ("{{ '%(n)03d' % item }}", "001"),
        ("{{ '{} {x[n]:>3}'.format(none, x=item) }}", "null   1"),
        ("{{ input.rows | map(attribute='a') }}", [2, 1]),
        ("{{ input.rows | map(attribute='b', default='-') }}", ["x", "-"]),
        ("{{ input.rows | map(attribute='b') | map('default', 0) }}", ["x", 0]),
        ("{{ input.rows | map(attribute='b') | select('defined') }}", ["x"]),
        ("{{ input.rows | selectattr('b', 'defined') | length }}", 1),
        ("{{ (input.rows | sort(attribute='a') | first).a }}", 1),
        ("{{ input.rows | groupby('a') | map(attribute='grouper') }}", [1, 2]),
        ("{{ input.rows | groupby('a') | first }}", [1, [{"a": 1}]]),
        ("{{ [[1], [2, 3]] | sum(start=[]) }}", [1, 2, 3]),
        ("{{ (range(2), {1: 2}, dict(item, m=2)) }}", [[0, 1], {"1": 2}, {"n": 1, "m": 2}]),
        ("{{ 0 < index <= 1 and 'x' not in item }}", True),
        ("{{ input.no.such[0].key | default('d') }}", "d"),
        ("{{ input.nothing.deeper | default(null) }}", None),
        ("{{ input.nothing.deeper is defined }}", False),
        ("{{ steps.off.output.x | default(input.no) | default([]) }}", []),
        ("{{ 'a' if false }}", None),
        ("<{{ 'a' if false }}>", "<>"),
        ("{% for k, v in item.items() %}{{ loop.index }}. {{ k }}={{ v }}{% endfor %}\n", "1. n=1\n"),
        (
            "{% set s = namespace(n=0) %}{% for r in [1, 2] %}{% set s.n = s.n + r %}{% endfor %}{{ s.n }}",
            "3",
        ),
    ],
)
def test_renders_plain_json_and_leaves_the_data_alone(source: Any, expected: Any) -> None:
    before = copy.deepcopy(SCOPE)
    result = render(source)
    assert (result, types(result)) == (expected, types(expected))
    assert before == SCOPE


@pytest.mark.parametrize(
    "expression",
    [
        *(f"' a <b>B</b> ' | {name}" for name in ("capitalize", "center(20)", "forceescape", "indent(2, true)")),
        *(f"' a <b>B</b> ' | {name}" for name in ("lower", "replace('b', 1)", "safe", "string", "striptags")),
        *(f"'one two three' | {name}" for name in ("title", "truncate(5)", "upper", "urlencode", "wordcount")),
        *(f"'one two three' | {name}" for name in ("wordwrap(5, wrapstring='|')", "reverse", "list", "last")),
        *(f"[3, 1, 3] | {name}" for name in ("batch(2, 0)", "slice(2)", "max", "min", "unique", "reverse")),
        *(f"[3, 2, 0] | {name}" for name in ("reject('odd')", "select", "select('gt', 2)", "sort", "count")),
        *(f"-2.567 | {name}" for name in ("abs", "int", "round(1, 'floor')", "float", "filesizeformat")),
        *(f"{{'b': 1, 'a': 2}} | {name}" for name in ("dictsort", "items", "urlencode", "join(', ')")),
        "[4 is divisibleby 2, 4 is even, 'a' is lower, 1 is sameas true, 1 is in [1], 7 // 2, 2 ** -1]",
    ],
)
def test_filters_agree_with_stock_jinja(expression: str) -> None:
    expected = jinja2.Environment().compile_expression(expression)()
    assert render("{{ " + expression + " }}") == json.loads(json.dumps(expected, default=list))


@pytest.mark.parametrize(
    "expression",
    [
        "input.txet.x",
        "[input.txet.x] | length",
        "{'a': [input.txet.x]}",
        "input.txet.x | tojson",
        "input.txet.x | map('upper')",
        "input.txet.x is none",
        "input.txet.x == 1",
        "input.txet.x in []",
        "input.txet.x.lower()",
        "input.txet.x[1:]",
        "item.get('n', input.txet.x)",
        "item[input.txet.x]",
        "dict(a=input.txet.x) | length",
        "'a' ~ input.txet.x",
        "1 if input.txet.x else 2",
    ],
)
def test_a_missing_key_is_named_wherever_it_hides(expression: str) -> None:
    with pytest.raises(ExpressionError, match=r"input\.txet\.x is missing: .*it has text, digits.*mean 'text'"):
        render("{{ " + expression + " }}")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ input.items }}", "input has no key 'items'"),
        ("{{ input.text.lower }}", "input.text is text"),
        ("{{ input.text.__class__ }}", "is missing"),
        ("{{ '{0.__class__}'.format(item) }}", "is missing"),
        ("{{ input.nothing.x }}", "input.nothing is null"),
        ("{{ input.rows[5] }}", "input.rows is a list of length 2"),
        ("{{ input.rows | map(attribute='b') | length }}", "no key 'b'"),
        ("{{ steps.off.output.x }}", "step 'off' was skipped. Add `| default(...)`"),
        ("{{ output }}", "'output' is undefined"),
        ("{{ [] | first }}", "empty"),
        ("a {{ 1 / 0 }}", "in `a {{ 1 / 0 }}`: division by zero"),
        ("{{ 1e308 * 10 }}", "JSON cannot hold inf"),
        ("{{ namespace() }}", "JSON cannot hold"),
        ("{{ item.lower() }}", "an object has no method lower()"),
        ("{% for x in input.nothing %}{% endfor %}", "expected a list and got null"),
    ],
)
def test_says_why_it_cannot_be_evaluated(source: str, message: str) -> None:
    template = Template(source)
    with pytest.raises(ExpressionError) as caught:
        template.render(SCOPE)
    assert message in str(caught.value)


def test_the_keys_listed_in_an_error_are_few() -> None:
    with pytest.raises(ExpressionError, match="and 9,980 more") as caught:
        Template("{{ input.x }}").render({"input": {f"key{n}": n for n in range(10_000)}})
    assert len(str(caught.value)) < 400


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ input.x ", "expected '}}'"),
        ("{{ a && b }}", "Write `and`"),
        ("{{ input | lenght if input }}", "Did you mean 'length'?"),
        ("{{ input | map('uper') }}", "Did you mean 'upper'?"),
        ("{{ input is defind }}", "Did you mean 'defined'?"),
        ("{{ len(input) }}", "value | length"),
        ("{{ input | random }}", "no filter 'random'"),
        ("{{ lipsum() }}", "no function 'lipsum'"),
        ("{{ input.rows.append(1) }}", "no method 'append'"),
        ("{{ steps }}", "steps.NAME.output"),
        ("{{ steps[item].output }}", "steps.NAME.output"),
        ("{{ steps.items() }}", "steps.NAME.output"),
        ("{% macro f() %}{{ f() }}{% endmacro %}", "only statements"),
        ("{% include 'x' %}", "only statements"),
        ("{% for x in input recursive %}{% endfor %}", "recursive"),
        pytest.param("{{ " + "(" * 500 + "1" + ")" * 500 + " }}", "nested", id="deep"),
    ],
)
def test_refuses_when_compiling(source: str, message: str) -> None:
    with pytest.raises(ExpressionError) as caught:
        Template({"deep": [source]})
    assert message in str(caught.value)


@pytest.mark.parametrize(
    "source",
    [
        "{{ 9 ** (9 ** 7) }}",
        "a {{ 'x' * 10**10 }}",
        "{{ [['x' * 10**6] * 10] * 10 }}",
        "{{ '%9999999999d' % 1 }}",
        "{{ '%.9999999999f' | format(1) }}",
        "{{ '{:>{}}'.format(1, 10**10) }}",
        "{{ 'x' | center(10**10) }}",
        "{{ 'x'.zfill(10**10) }}",
        "{{ ('x\n' * 10**4) | indent(10**6) }}",
        "{{ [[1]] | tojson(10**10) }}",
        "{{ 1 | round(-(10**10)) }}",
        "{{ [1] | batch(10**10, 0) }}",
        "{{ [1] | slice(10**10) }}",
        "{{ range(10**30) }}",
        "{{ ('x' * 10**5).replace('x', 'y' * 10**5) }}",
        "{{ range(10**4) | join('y' * 10**5) }}",
        "{{ range(10**4) | map('center', 10**6) }}",
        "{% set r = range(10**4) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
        "{% set r = range(10**5) %}{% for a in r %}{{ a in r }}{% endfor %}",
        "{% set n = namespace(s='x') %}{% for i in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
        "{% set n = namespace(s=3) %}{% for i in range(99) %}{% set n.s = n.s * n.s %}{% endfor %}",
        "{% set n = namespace(s='x' * 999) %}{% for i in range(99) %}{% set n.s = [n.s, n.s] %}{% endfor %}",
        "{% set n = namespace(s=1) %}{% for i in range(999) %}{% set n.s = [n.s] %}{% endfor %}",
    ],
)
def test_stops_what_would_hold_up_the_orchestrator(source: str) -> None:
    template = Template(source)
    with pytest.raises(TooLarge, match=r"^in `"):
        template.render(SCOPE)


def test_has_room_for_the_largest_fan_out() -> None:
    scope = {"input": [{"n": n, "label": "ab"} for n in range(100_000)]}
    assert Template("{{ input | selectattr('n', 'odd') | map(attribute='n') | sum }}").render(scope) == 50_000**2
    lines = Template("{% for row in input %}{{ row.n }}: {{ row.label }}\n{% endfor %}").render(scope)
    assert lines.endswith("99999: ab\n")


def test_selecting_from_data_neither_walks_nor_copies_it() -> None:
    class Unwalkable(list[int]):
        def __iter__(self) -> Any:
            raise AssertionError("walked")

    scope = {"input": {"big": Unwalkable([5, 6, 7])}, "index": 1}
    for source in ("{{ input.big }}", "{{ input.big | default([]) }}"):
        assert Template(source).render(scope) is scope["input"]["big"]
    sources = ["{{ input.big[index] }}", "{{ input.big[index + 1] }}", "{{ input.big | length }}"]
    assert Template(sources).render(scope) == [6, 7, 3]


def test_knows_what_it_mentions() -> None:
    template = Template(
        [
            "{{ steps.a.output[index] }}",
            "{{ steps['b'].status ~ steps.c.get('output') }}",
            "{% for row in input %}{{ row }}{{ loop.index }}{{ range(2) }}{% endfor %}",
            "{% if item %}{% set own = 1 %}{% else %}{% set own = 2 %}{% endif %}{{ own }}",
        ]
    )
    assert template.steps == {"a", "b", "c"}
    assert template.step_fields == {("a", "output"), ("b", "status")}
    assert template.names == {"steps", "index", "input", "item"}


def test_plain_paths_need_no_jinja() -> None:
    program = (
        "import sys; from rolemesh_protocol.expressions import Template;"
        "print(Template('{{ input.a }}').render({'input': {'a': 1}}), 'jinja2' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "1 False\n"
