"""Tests of patterns, the blackboard and triggers in mesh.yaml."""

import pytest

from rolemesh_protocol.errors import InvalidMesh
from rolemesh_protocol.expressions import Template
from rolemesh_protocol.mesh.graph import board_keys, reachable_roles
from rolemesh_protocol.mesh.mermaid import mermaid
from rolemesh_protocol.mesh.model import Mesh
from rolemesh_protocol.mesh.parsing.parser import parse_mesh


def mesh(step: str = "{role: a}", workflow: str = "", reads: str = "notes") -> Mesh:
    text = f"""\
name: demo
roles: {{a: &r {{handler: r:f}}, b: *r, c: *r, owner: *r, reader: {{handler: r:f, reads: [{reads}]}}}}
workflows:
  w:
    board: {{notes: {{owner: owner}}, secret: {{owner: owner}}}}
    {workflow}
    steps:
      s: {step}
"""
    return parse_mesh(text, filename="mesh.yaml", environ={}).mesh


@pytest.mark.parametrize(
    ("step", "roles", "drawn"),
    [
        ("{role: [a, b], review: {role: a, editor: c}}", "a b c", "role a or b<br>reviewed by a, edited by c"),
        ("{role: a, review: {role: b}, cache: 1h}", "a b", "reviewed by b"),
        ("{vote: {roles: [a, a], by: {role: b}, key: x.y}, min_confidence: 0.5}", "a b", "by arbiter b"),
        ("{debate: {roles: [a, b], judge: c}, timeout: 1s, on_error: human}", "a b c", "judged by c"),
        ("{plan: {role: a, allow: [b]}, undo: {role: c}, retries: 0}", "a b c", "plan by a<br>using b"),
        ("{role: reader, input: '{{ board.notes }}', when: '{{ board.secret }}'}", "reader", "b0 -. read by .-> s0"),
        ("{role: owner, input: '{{ board }}'}", "owner", "s0 -. writes .-> b1"),
    ],
)
def test_reaches_and_draws_every_role(step: str, roles: str, drawn: str) -> None:
    parsed = mesh(step, "triggers: [paid]")
    assert reachable_roles(parsed, "w") == set(roles.split())
    assert drawn in mermaid(parsed, "w")
    assert 'e0>"event paid"] --> s0' in mermaid(parsed, "w")


@pytest.mark.parametrize(
    ("place", "written", "expected"),
    [
        ("step", "{role: []}", "role is empty"),
        ("step", "{role: [a, x-y]}", "A name is up to 64"),
        ("step", "{role: [a, a]}", "repeats 'a'"),
        ("step", "{role: [a, z]}", "role[1] names an unknown role"),
        ("step", "{role: [a, b], cache: 1h}", "`cache` and a list"),
        ("step", "{role: [a, b], on_error: cached}", "`on_error: cached` and a list"),
        ("step", "{role: a, review: {role: b}, on_error: cached}", "and `review`"),
        ("step", "{role: a, review: {role: b, editor: z}}", "editor names an unknown role"),
        ("step", "{value: 1, review: {role: b}}", "only a role step"),
        ("step", "{vote: {roles: [a]}}", "at least 2 entries"),
        ("step", "{vote: {roles: [a, b], by: {role: z}}}", "by.role names an unknown role"),
        ("step", "{vote: {roles: [a, b], quorum: 3}}", "only 2 voters"),
        ("step", "{vote: {roles: [a, b], weights: {c: 2}}}", "does not vote"),
        ("step", "{vote: {roles: [a, b], key: 'x[0]'}}", "neither a dotted path"),
        ("step", "{vote: {roles: [a, b], key: '{{ input }}'}}", "uses 'input'"),
        ("step", "{vote: {roles: [a, b]}, cache: 1h}", "only a role step"),
        ("step", "{debate: {roles: [a, a, a, a, a, a, a, a, a, a, a], judge: c}}", "The most is 10"),
        ("step", "{debate: {roles: [a, b], judge: c}, min_confidence: 0.5}", "only a role or vote step"),
        ("step", "{plan: {role: a, allow: [z]}}", "allow[0] names an unknown role"),
        ("step", "{role: reader, cache: 1h}", "reads or owns board key 'notes'"),
        ("step", "{value: '{{ board.ntes }}'}", "Did you mean 'notes'?"),
        ("step", "{role: reader, input: '{{ board | tojson }}'}", "passes board.secret to role 'reader'"),
        ("step", "{role: a, for_each: '{{ board.notes }}'}", "for_each passes board.notes"),
        ("step", "{role: reader, review: {role: a}, input: '{{ board.notes }}'}", "to role 'a'"),
        ("step", "{role: reader, undo: {role: a, input: '{{ board.notes }}'}}", "undo.input passes"),
        ("workflow", "triggers: [{event: e, when: '{{ input.x }}'}]", "see only event"),
        ("workflow", "triggers: ['']", "is empty"),
        pytest.param("workflow", f"pinned: [{'字' * 6000}]", "larger than 16 KiB", id="pinned"),
        ("reads", "ntes", "unknown board key 'ntes'. Did you mean 'notes'?"),
    ],
)
def test_names_the_mistake(place: str, written: str, expected: str) -> None:
    with pytest.raises(InvalidMesh) as caught:
        mesh(**{place: written})
    (mistake,) = str(caught.value).splitlines()
    assert expected in mistake


def test_pinned_text_is_kept_word_for_word() -> None:
    assert mesh(workflow="pinned: ['No {{ or ${X}']").workflows["w"].pinned == ("No {{ or ${X}",)


@pytest.mark.parametrize(
    ("expression", "keys"),
    [
        ("board.notes.x", {"notes"}),
        ("board['notes'] | default(1)", {"notes"}),
        ("board[input.key]", {"notes", "secret"}),
        ("board", {"notes", "secret"}),
        ("input.board.notes", set()),
    ],
)
def test_a_step_reads_only_the_keys_that_it_mentions(expression: str, keys: set[str]) -> None:
    workflow = mesh(f'{{value: "{{{{ {expression} }}}}"}}').workflows["w"]
    assert board_keys(workflow.steps["s"], workflow) == keys


def test_renders_the_board_and_the_event() -> None:
    template = Template(["{{ board.a }}", "{{ event.b }}"])
    assert template.render({"board": {"a": 1}, "event": {"b": 2}}) == [1, 2]
