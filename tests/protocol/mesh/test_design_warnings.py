"""Tests of the warnings about designs that are valid but tend to work badly."""

from pathlib import Path

import pytest

from rolemesh_protocol.mesh.checks import design_warnings
from rolemesh_protocol.mesh.parsing.parser import parse_mesh

ROOT = Path(__file__).parents[3]
MESH = """\
name: demo
limits: {lock: {concurrency: 1}}
tools: {pay: {handler: t:f}, safe: {handler: t:f, limits: [lock]}}
roles: {a: &r {handler: r:f}, b: *r, c: *r, d: {<<: *r, limits: [lock]}, slow: {<<: *r, timeout: 40s},
  payer: {<<: *r, tools: [pay]}, careful: {<<: *r, tools: [safe]}, boss: {<<: *r, delegates: [payer]}}
workflows:
  w: """
FOUR = "a: {role: a}, b: {role: a}, c: {role: a}, d: {role: a}"
ALL = "'{{ [steps.a.output, steps.b.output, steps.c.output, steps.d.output] }}'"
AFTER = "input: '{{ steps.s.output }}'"
BOARD = "board: {k: {owner: a}}"


def warnings(text: str) -> list[str]:
    return design_warnings(parse_mesh(text, filename="mesh.yaml", environ={}, needs=lambda path: False))


@pytest.mark.parametrize(
    ("settings", "steps", "expected"),
    [
        ("", "s: {role: [a, b, c, d, slow, payer, careful, boss]}", "has 8 roles"),
        ("", "s: {role: [a, b, c, d, slow, payer, careful]}", None),
        ("", f"{FOUR}, e: {{role: a, input: {ALL}}}", "fed by 4 steps"),
        ("", f"{FOUR}, e: {{value: {ALL}}}", None),
        ("deadline: 1m", f"s: {{role: slow}}, t: {{role: a, timeout: 30s, {AFTER}}}", "end of step 't'"),
        ("deadline: 1m", "s: {role: slow}, t: {role: slow}, u: {role: a}", None),
        ("deadline: 1m", "s: {role: boss}", "approval of 'pay'"),
        ("deadline: 1m", "s: {human: {question: q}}", "wait for a person"),
        ("deadline: 1m", "s: {human: {question: q, expires: 30s}}", None),
        ("deadline: 1d", "s: {human: {question: q}}", None),
        ("", "s: {role: payer}, t: {role: boss}", "steps 's' and 't' can use the write tool 'pay'"),
        ("", f"s: {{role: payer}}, m: {{role: a, {AFTER}}}, t: {{role: payer, needs: [m], input: 1}}", None),
        ("", "s: {role: payer, when: '{{ input }}'}, t: {role: payer, when: '{{ not input }}'}", None),
        ("", "s: {role: careful, for_each: [1, 2]}", None),
        ("", "s: {vote: {roles: [payer, payer]}}", "several tasks of step 's'"),
        (BOARD, "s: {role: a, for_each: [1, 2]}", "can write board key 'k'"),
        (BOARD, "s: {role: a, for_each: [1, 2], max_parallel: 1}", None),
        ("board: {k: {owner: d}}", "s: {role: d, for_each: [1, 2]}", None),
        ("pinned: ['In {{ input.language }}']", "s: {role: a}", "looks like an expression"),
        ("triggers: [again]", "s: {role: a}", None),
        ("triggers: ['0 3 * * *']", "s: {role: a}", 'write {cron: "0 3 * * *"}'),
        ("triggers: ['@daily']", "s: {role: a}", "names an event"),
        ("triggers: ['an order was paid late', {cron: '0 3 * * *'}]", "s: {role: a}", None),
    ],
)
def test_warns_only_of_the_risky_design(settings: str, steps: str, expected: str | None) -> None:
    found = warnings(f"{MESH}{{steps: {{{steps}}}, {settings}}}")
    assert len(found) == bool(expected)
    assert not expected or (found[0].startswith("mesh.yaml:7: ") and expected in found[0])


def test_warns_of_a_prompt_that_is_written_as_a_template() -> None:
    mesh = "name: demo\nmodels: {m: {provider: openai, model: m}}\nroles: {a: {model: m, prompt: '%s'}}"
    (warning,) = warnings(mesh % "Title for {{ input.text }}")
    assert warning.startswith("mesh.yaml:3: roles.a.prompt looks like an expression")
    for text in ("{{metadata}}", "{{ tenant }}", "Dear {{customer.name}}", "{% if vip %}Be kind.{% endif %}"):
        assert "prompt_suffix" in warnings(mesh % text)[0]
    for text in ("Keep {{name}} as it is", 'Reply like {{ "a": 1 }}', "Take 5 {%} off"):
        assert not warnings(mesh % text)


def test_warns_of_long_instructions() -> None:
    (warning,) = warnings(f"name: demo\ninstructions: {'word ' * 500}")
    assert warning.startswith("mesh.yaml:2: instructions are 2,499 bytes")


@pytest.mark.parametrize(
    "file",
    sorted([*ROOT.glob("examples/*/mesh.yaml"), *ROOT.glob("rolemesh/starter/**/mesh.yaml")]),
    ids=lambda file: file.parent.name,
)
def test_the_examples_give_none(file: Path) -> None:
    assert warnings(file.read_text()) == []
