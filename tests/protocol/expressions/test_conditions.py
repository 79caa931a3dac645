"""Tests of which values count as true in a condition."""

import pytest

from rolemesh_protocol.errors import ExpressionError
from rolemesh_protocol.expressions import Template


@pytest.mark.parametrize("text", ["FALSE", "false ", "No", "N", "0", "0.00", "0,0", "off", "null", " ", "FALSCH", "否"])
def test_text_that_reads_as_false_is_no_condition(text):
    with pytest.raises(ExpressionError, match=r"in `{{ input.send }}`: .* is text.*column a type.*or compare it"):
        Template("{{ input.send }}").test({"input": {"send": text}})


def test_other_values_are_true_unless_they_are_empty():
    condition = Template("{{ input }}")
    assert all(condition.test({"input": value}) is True for value in (True, 2, "TRUE", "no thanks", "007", [0]))
    assert all(condition.test({"input": value}) is False for value in (False, None, 0, "", [], {}))
    assert (Template(True).test({}), Template(False).test({})) == (True, False)


@pytest.mark.parametrize(
    "source",
    [
        "{{ not input }}",
        "{{ input and true }}",
        "{{ true and input }}",
        "{{ input or false }}",
        "{{ input or 'unknown' }}",
        "{{ 1 if input else 2 }}",
        "{% if input %}a{% endif %}",
        "{% if false %}a{% elif input %}b{% endif %}",
        "{% for each in [input] if each %}a{% endfor %}",
        "{{ [input] | select }}",
        "{{ [{'send': input}] | rejectattr('send') }}",
    ],
)
def test_every_test_of_truth_refuses_such_text(source):
    with pytest.raises(ExpressionError, match="'FALSE' is text"):
        Template(source).test({"input": "FALSE"})


def test_such_text_can_be_compared_or_kept_as_text():
    sources = ["{{ input == 'yes' }}", "{{ input != '' }}", "{{ input or 'not given' }}", "{{ false and input }}"]
    assert Template(sources).render({"input": "no"}) == [False, True, "no", False]


@pytest.mark.parametrize(
    ("source", "filled", "empty"),
    [
        ("{% if input.reply %}They said {{ input.reply }}{% endif %}.", "They said No.", "."),
        ("{{ input.reply | lower if input.reply else 'silence' }}", "no", "silence"),
        ("{{ input.reply or input.draft or 'silence' }}", "No", "silence"),
        ("{{ input.draft or input.reply or null }}", "No", None),
        ("{{ input.reply | default(input.draft, true) }}", "No", ""),
    ],
)
def test_asking_whether_text_is_there_to_be_used_accepts_any_text(source, filled, empty):
    results = [Template(source).render({"input": {"reply": reply, "draft": ""}}) for reply in ("No", "")]
    assert results == [filled, empty]
