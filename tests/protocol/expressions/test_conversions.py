"""A conversion in an expression gives the value that was meant, or an error."""

import pytest

from rolemesh_protocol.errors import ExpressionError, TooLarge
from rolemesh_protocol.expressions import Template


def render(expression, x=None, y=None):
    return Template("{{ " + expression + " }}").render({"x": x, "y": y})


@pytest.mark.parametrize("name", ["float", "int"])
@pytest.mark.parametrize("value", ["", "n/a", "nan", "inf", None, [1], {}])
def test_what_is_no_number_is_an_error_unless_a_default_is_given(name, value):
    for expression in (f"x | {name} > 50", f"[x] | map('{name}')", f"x | {name} | default(0)"):
        with pytest.raises(ExpressionError, match=f"`{name}` cannot read .* as a number"):
            render(expression, value)
    assert render(f"[x | {name}(-1), x | {name}(default=none)]", value) == [-1, None]


@pytest.mark.parametrize("conversion", ["float", "int", "float(0)", "int(0)"])
@pytest.mark.parametrize("value", ["1,200.00", "12,5", "$5", "5 kg", "0x1F"])
def test_an_amount_that_cannot_be_read_never_becomes_the_default(conversion, value):
    with pytest.raises(ExpressionError, match=r"cannot read .* as a number. Remove any unit"):
        render(f"x | {conversion} > 50", value)


@pytest.mark.parametrize(
    ("expression", "x", "expected"),
    [
        ("x | float", " 1200.50 ", 1200.5),
        ("x | float", 10**30, 1e30),
        ("x | replace(',', '') | float", "1,200.00", 1200.0),
        ("x | int", "9007199254740993.0", 9007199254740993),
        ("x | int", "1e3", 1000),
        ("x | int", True, 1),
        ("x | float | int", "19.99", 19),
        ("x | int(base=16)", "0x1F", 31),
        ("x | round", 2.5, 3.0),
        ("x | round(2)", 1.005, 1.01),
        ("x | round(2, 'floor')", 0.29, 0.29),
        ("x | round(2, 'ceil')", 1.1, 1.1),
        ("x | round(0, 'floor')", 2**53 + 1, 2**53 + 1),
        ("x | round(-2)", 1250, 1300),
        ("[x[7] | default(0), x.get(7, 0), 7 in x, 8 in x]", {"7": 5}, [5, 5, True, False]),
        ("[x == 5, x in [5], x != true, x > '6', x == '7']", "7", [False, False, True, True, True]),
        ("[x ~ x, '0' + x + x, '0' * 2]", "7", ["77", "077", "00"]),
        ("x | sort", ["02134", "01000"], ["01000", "02134"]),
        ("x | max", ["2026-01-02", "2026-01-10"], "2026-01-10"),
        ("x | groupby('a', default='-') | map(attribute='grouper')", [{"a": "9"}, {"a": "10"}, {}], ["-", "10", "9"]),
    ],
)
def test_gives_the_value_that_was_meant(expression, x, expected):
    result = render(expression, x)
    assert (result, type(result)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("expression", "x", "y", "message"),
    [
        ("x | int", "50.9", None, "would cut '50.9'"),
        ("x | int", "1.000", None, "would cut"),
        ("x | float", "9007199254740993", None, "would lose digits"),
        ("x | float", "1e999", None, "would lose digits"),
        ("x | round", "2.5", None, "expected a number and got text"),
        ("x == y", "5", 5, "'5' is text, so it never equals the number 5"),
        ("x != y", 19.9, "19.90", "never equals"),
        ("x == false", "FALSE", None, "never equals false"),
        ("x is true", "TRUE", None, "never equals true"),
        ("x in y", "5", [4, 5], "never equals"),
        ("x not in y", 5, ["4", "5"], "never equals"),
        ("x | selectattr('id', 'eq', y)", [{"id": "5"}], 5, "never equals"),
        ("x > y", "1,200.00", "50", "would count as less than '50'"),
        ("x | max", ["9", "10"], None, "would count as less"),
        ("x | sort(attribute='a,b')", [{"a": 1, "b": "9"}, {"a": 1, "b": "10"}], None, "would count as less"),
        ("x | dictsort(by='value')", {"a": "9", "b": "10"}, None, "would count as less"),
        ("x + y", "1", "2", "would join it"),
        ("x * y", "4.50", 3, "would repeat it"),
        ("{1: x, '1': y}", 1, 2, "two keys"),
    ],
)
def test_refuses_what_would_silently_be_wrong(expression, x, y, message):
    with pytest.raises(ExpressionError, match=message):
        render(expression, x, y)


SAME_HASH = [number * (2**61 - 1) for number in range(10_000)]
LONG = "a" * 1_000_000


@pytest.mark.parametrize(
    ("source", "x"),
    [
        ("{{ x | unique }}", SAME_HASH),
        ("{{ dict(x) }}", [[number, 1] for number in SAME_HASH]),
        ("{{ x.rfind('ab' ~ x[:500000]) }}", LONG),
        ("{{ x | trim('世' * 500000 ~ 'a') }}", LONG),
        ("{{ x % [] }}", "%%" * 1_000_000),
        ("{{ x | int }}", "1e999999999"),
        ("{{ range(x, x + 1000000) | length }}", 10**3999),
        ("{% for i in range(100000) %}{{ [x, x] | max | length }}{% endfor %}", LONG),
        ("{% for i in range(100000) %}{{ [[x], [x]] | merge | length }}{% endfor %}", LONG),
        ("{% for i in range(100000) %}{{ x[0] // x[1] > 0 }}{% endfor %}", [10**3999, 7**2000]),
    ],
    ids=lambda value: value if isinstance(value, str) and value.startswith("{") else "",
)
def test_work_that_grows_with_the_data_is_counted(source, x):
    with pytest.raises(TooLarge):
        Template(source).render({"x": x})
