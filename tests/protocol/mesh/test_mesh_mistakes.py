"""Each mistake is reported once, on its line, with its likely fix."""

import pytest

from rolemesh_protocol.errors import InvalidMesh
from rolemesh_protocol.mesh.parsing.parser import parse_mesh

MESH = """\
name: demo
limits:
  provider: {{tokens_per_minute: 100}}
  {limit}
roles:
  writer:
    handler: roles:write
    {role}
workflows:
  answer:
    {workflow}
    steps:
      first: {{role: writer}}
      second: {step}
"""
DEFAULTS = {"limit": "lock: {concurrency: 1}", "role": "", "workflow": "", "step": "{role: writer}"}
LINES = {"limit": 4, "role": 8, "workflow": 11, "step": 14}


def mistakes(text: str) -> list[str]:
    with pytest.raises(InvalidMesh) as caught:
        parse_mesh(text, filename="mesh.yaml", environ={})
    return str(caught.value).splitlines()


@pytest.mark.parametrize(
    ("place", "written", "expected"),
    [
        ("limit", "lock: {burst: 2s}", "limit 'lock' caps nothing. Give it one of requests_per_minute"),
        ("limit", "lock: {concurrency: true}", "is true. It must be a whole number"),
        ("limit", "lock: {concurrency: 1, burst: 5m}", "It must be at most 60"),
        ("limit", "my-lock: {concurrency: 1}", "Try 'my_lock'"),
        ("limit", "lock:", "limits.lock is empty. It must be an object"),
        ("limit", "lock: {concurrency: ${N:-1}}", "put quotes around a variable"),
        ("limit", "provider: {concurrency: 1}", "the key 'provider' is also on line 3"),
        ("role", "timout: 5s", "unknown key 'timout' in roles.writer. Did you mean 'timeout'?"),
        ("role", "colour: red", "The keys here are limits, description"),
        ("role", "timeout: 5 minutes", 'is "5 minutes". Write it like 500ms'),
        ("role", "retries: -1", "It must be at least 0"),
        ("role", "retries: 1.5", "It must be a whole number"),
        ("role", "retries: .inf", "which JSON cannot hold"),
        ("role", "description: 2024", "It must be text: put it in quotes"),
        ("role", "description: note: this", "Put quotes around a value"),
        ("role", "description: ${A:?x}", "malformed variable"),
        ("role", "isolation: proces", "Did you mean 'process'?"),
        ("role", "breaker: true", "It must be false or an object"),
        ("role", "memory: true", "It must be an object. Its keys are turns, "),
        ("workflow", "schedule: '0 3 * * *'", "Write it like `triggers: [{cron: "),
        ("role", "breaker: {failure: 3}", "unknown key 'failure' in roles.writer.breaker. Did you mean"),
        ("role", "limits: provider", "It must be a list: put it in [ ]"),
        ("role", "limits: [provder]", "unknown limit 'provder'. Did you mean 'provider'?"),
        ("role", "limits: [a-b]", "A name is up to 64"),
        ("role", r'limits: [{name: lock, "\ud83d": 1}]', "half of a surrogate pair"),
        ("role", "limits: [3]", "It must be text or {name: ...}"),
        ("role", "limits: [{key: x}]", "roles.writer.limits[0] has no 'name'"),
        ("role", "limits: [lock, {name: lock}]", "repeats an earlier limit and key"),
        ("role", "limits: [{name: lock, tokens: 5}]", "a limit that does not count them"),
        ("role", "limits: [{name: provider, tokens: -5}]", "It must be at least 0"),
        ("role", "limits: [{name: provider, tokens: input.n}]", "Write exactly one expression"),
        ("role", "limits: [{name: lock, key: '{{ steps.a }}'}]", "Expressions here see only input"),
        ("workflow", "timeout: 5m", "Did you mean 'deadline'?"),
        ("workflow", "output: '{{ steps.frist.output }}'", "unknown step 'frist'. Did you mean 'first'?"),
        ("workflow", "output: {{ input }}", "unquoted {{ }} as an object. Put quotes around"),
        ("workflow", "output: {{ input }} and more", "Put quotes around"),
        ("workflow", 'output: "{{ input["a"] }}"', "own quotes as single ones"),
        ("workflow", "output: [1, 2", "closing quote or bracket"),
        ("workflow", "output: 'open", "closing quote or bracket"),
        ("workflow", "output: !!binary aGk=", "has the tag !!binary"),
        ("workflow", "output: !!set {a, b}", "has the tag !!set"),
        ("workflow", "output: *nothing", "Define the &anchor"),
        ("workflow", "output: &me [*me]", "alias inside its own anchor"),
        ("workflow", "output: &me {<<: *me}", "alias inside its own anchor"),
        ("workflow", "output: {<<: 3}", "can only merge objects"),
        ("workflow", "output: \x07", "U+0007"),
        ("workflow", "\toutput: 1", "spaces, not tabs"),
        ("workflow", "input: {type: objct}", "Did you mean 'object'?"),
        ("workflow", "input: {text: string}", "under `properties`"),
        ("workflow", "input: {pattern: '('}", "is not valid JSON Schema"),
        ("workflow", "input: {$schema: 3}", "is not valid JSON Schema"),
        ("workflow", "input: {items: {$ref: other.json}}", "Nothing is fetched"),
        ("workflow", "input: {$ref: '#/$defs/gone'}", "not in this schema"),
        ("step", "{rol: writer}", "Did you mean 'role'?"),
        ("step", "{role: writer, depends_on: [first]}", "Did you mean 'needs'?"),
        ("step", "{role: writter}", "unknown role 'writter'. Did you mean 'writer'?"),
        ("step", "{workflow: anser}", "Did you mean 'answer'?"),
        ("step", "{input: 1}", "does nothing. Give it exactly one of role, value, workflow"),
        ("step", "{role: writer, value: null}", "has role and value"),
        ("step", "{value: 1, needs: [zzz]}", "unknown step 'zzz'. Choose from first, second"),
        ("step", "{role: writer, needs: [first]}", 'no `input`. Say what it gets: input: "{{ steps.first'),
        ("step", "{value: '{{ steps.second.output }}'}", "cycle: second -> second"),
        ("step", "{value: '{{ steps.first.ouput }}'}", "Did you mean 'output'?"),
        ("step", "{value: '{{ steps.first.label }}'}", "Did you mean steps.first.output.label?"),
        ("step", "{value: '{{ first.output }}'}", "Did you mean steps.first.output?"),
        ("step", "{value: '{{ inputs.a }}'}", "Did you mean 'input'?"),
        ("step", "{value: {a: ['{{ input | uper }}']}}", "value.a[0], in `{{ input | uper }}`: there is no"),
        ("step", "{value: '{{ item }}'}", "of a step with for_each"),
        ("step", "{value: 1, for_each: [1], when: '{{ item }}'}", "uses 'item'"),
        ("step", "{value: 1, for_each: ['{{ index }}']}", "uses 'index'"),
        ("step", "{value: '{{ error }}'}", "only in on_error.use"),
        ("step", "{value: 1, on_error: {use: '{{ output }}'}}", "only in undo.input"),
        ("step", "{value: 1, when: input.ok}", "when is plain text"),
        ("step", "{value: 1, when: '{{ input.n }} > 3'}", "text around its {{ }}"),
        ("step", "{value: 1, when: [1]}", "It must be text, true or false"),
        ("step", "{value: 1, for_each: input.rows}", "for_each is plain text"),
        ("step", "{value: 1, batch_size: 2}", "has `batch_size` but no `for_each`"),
        ("step", "{value: 1, for_each: [], max_failures: 0}", "Add `on_error: continue`"),
        ("step", "{workflow: answer, retries: 0}", "only a role, vote, debate or plan step takes that"),
        ("step", "{workflow: answer, on_error: cached}", "has `on_error: cached`"),
        ("step", "{value: 1, input: null}", "is a value step, but has `input`"),
        ("step", "{value: 1, undo: {role: writer}}", "only a role, workflow, vote, debate or plan step"),
        ("step", "{value: 1, on_error: {role: writer}}", "has `on_error: {role}`"),
        ("step", "{role: writer, undo: {role: nobody}}", "unknown role 'nobody'"),
        ("step", "{role: writer, on_error: {role: nobody}}", "unknown role 'nobody'"),
        ("step", "{role: writer, on_error: contine}", "Did you mean 'continue'?"),
        ("step", "{role: writer, on_error: {x: 1}}", "fail, continue, cached, human, {use: ...} or {role: ...}"),
        ("step", "{role: writer, on_error: {rol: writer}}", "Did you mean 'role'?"),
        ("step", "{role: writer, on_error: {use: 1, role: writer}}", "unknown key 'role'"),
        ("step", "{role: writer, retries: '${N}'}", "not an expression or a variable"),
    ],
)
def test_names_the_line_and_the_fix(place: str, written: str, expected: str) -> None:
    (mistake,) = mistakes(MESH.format_map({**DEFAULTS, place: written}))
    assert mistake.startswith(f"mesh.yaml:{LINES[place]}: ")
    assert expected in mistake


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "mesh.yaml:1: the file is empty"),
        ("---\n# nothing yet\n", "mesh.yaml:1: the file is empty"),
        ("- name: a\n", "mesh.yaml:1: the file is a list"),
        ("```yaml\nname: a\n```\n", "Remove the ``` lines"),
        ("name: a\nlimits:\n", "mesh.yaml:2: limits is empty. It must be an object. Fill it in, or remove"),
        ("roles: {}\n", "mesh.yaml:1: the file has no 'name'"),
        ("name: a\n---\nname: b\n", "mesh.yaml:2: the file holds more than one"),
        ("name:a\nroles: {}\n", "Put a space after the colon"),
        ("name: a\nroles:\n  - handler: a:b\n", "with no dash"),
        ("name: a\nroles:\n  r:\n    handlr: a:b\n", "mesh.yaml:4: unknown key 'handlr'"),
        (
            "name: a\nroles:\n  r:\n    handler: roles.write\n",
            "mesh.yaml:4: roles.r.handler is 'roles.write'",
        ),
        ("name: a\nroles:\n  r:\n    handler: roles.py:write\n", "Write module:name"),
        ("name: a\nworkflows:\n  w:\n    steps: {}\n", "mesh.yaml:4: workflows.w.steps is empty"),
        pytest.param("name: a\n#" + "x" * 2**20, "larger than 1 MiB", id="large"),
        pytest.param("name: " + "[" * 200 + "]" * 200, "nested more than 100 levels", id="deep"),
    ],
)
def test_refuses_a_file(text: str, expected: str) -> None:
    (mistake,) = mistakes(text)
    assert expected in mistake


@pytest.mark.parametrize("level", ["[*a{0}, *a{0}, *a{0}]", "{{<<: [*a{0}, *a{0}, *a{0}]}}"])
def test_refuses_an_alias_bomb(level: str) -> None:
    text = "a0: &a0 {x: y}\n" + "".join(f"a{n + 1}: &a{n + 1} {level.format(n)}\n" for n in range(30))
    assert "more than 200,000" in mistakes(text)[0]


@pytest.mark.parametrize(
    "written",
    ["02134", "1.10", "1e3", "12E45", "0x1F", "0o17", "0b11", "1_000", "+4930123", "7.", "0.12345678901234567890"],
)
def test_says_to_quote_data_that_yaml_reads_as_another_number(written: str) -> None:
    for place, text in (
        ("step", f"{{role: writer, input: {{zip: {written}}}}}"),
        ("step", f"{{for_each: [{written}], value: 1}}"),
        ("workflow", f"input: {{enum: [{written}]}}"),
    ):
        (mistake,) = mistakes(MESH.format_map({**DEFAULTS, place: text}))
        assert mistake.startswith(f"mesh.yaml:{LINES[place]}: ")
        assert f"is {written}, which YAML reads as" in mistake and "Quote it" in mistake


def test_a_number_may_be_written_in_any_way_where_it_can_only_be_a_number() -> None:
    written = {
        "limit": "daily: {tokens_per_day: 1_000_000, usd_per_day: 2.50}",
        "workflow": "input: {minimum: 0.10, maximum: 1e3}",
        "step": "{value: [0, -7, 1.0, 0.00001, .5, 1e-06, '02134', 2026-01-02, 12:30, NO, {007: a}]}",
    }
    mesh = parse_mesh(MESH.format_map({**DEFAULTS, **written}), filename="mesh.yaml", environ={}).mesh
    expected = [0, -7, 1.0, 1e-5, 0.5, 1e-6, "02134", "2026-01-02", "12:30", "NO", {"007": "a"}]
    assert mesh.workflows["answer"].steps["second"].value == expected


def test_lists_mistakes_of_every_kind_together_in_line_order() -> None:
    written = {"limit": "lock: {concurrency: '${N}'}", "role": "timout: 1", "step": "{role: nobody}"}
    found = mistakes(MESH.format_map({**DEFAULTS, **written}))
    assert [mistake.split(": ")[0] for mistake in found] == ["mesh.yaml:4", "mesh.yaml:8", "mesh.yaml:14"]


def test_a_flood_of_mistakes_is_cut_short() -> None:
    found = mistakes("name: a\nroles:\n" + "".join(f"  r{n}: 1\n" for n in range(80)))
    assert found[50:] == ["mesh.yaml: and 30 more mistakes"]


def test_names_a_cycle_in_the_order_of_waiting() -> None:
    steps = "{a: {value: 1, needs: [b]}, b: {value: '{{ steps.c.output }}'}, c: {value: 1, needs: [a]}}"
    assert "a -> b -> c -> a" in mistakes(f"name: m\nworkflows: {{w: {{steps: {steps}}}}}")[0]


def test_finds_a_cycle_through_thousands_of_steps() -> None:
    steps = "".join(f"      s{n}:\n        value: '{{{{ steps.s{(n + 1) % 2000} }}}}'\n" for n in range(2000))
    (mistake,) = mistakes("name: m\nworkflows:\n  w:\n    steps:\n" + steps)
    assert "s5 -> (1,992 more) -> s1998 -> s1999 -> s0" in mistake
