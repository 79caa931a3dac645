"""Tests of models, tools, guards, budgets, webhooks and human steps in mesh.yaml."""

import copy
import json
import random
from typing import Any

import jsonschema_rs
import pytest

from rolemesh_protocol.errors import InvalidInput, InvalidMesh
from rolemesh_protocol.key_paths import value_at, walk
from rolemesh_protocol.mesh.graph import dependencies, model_chain, reachable_roles
from rolemesh_protocol.mesh.mermaid import mermaid
from rolemesh_protocol.mesh.parsing.editor_schema import mesh_schema
from rolemesh_protocol.mesh.parsing.parser import MeshDocument, parse_mesh
from rolemesh_protocol.mesh.parsing.yaml_reader import read_yaml
from rolemesh_protocol.validation.checker import input_checker

SAMPLE = """\
name: support
instructions: Prices look like ${PRICE}.
limits: {rate: {tokens_per_minute: 9000}, lock: {concurrency: 1}, seats: {concurrency: 4}}
models:
  small: {model: s, base_url: "http://localhost/v1", api_key_env: LLM_API_KEY_2, limits: [rate], fallback: [big]}
  big: {provider: openai, model: b, limits: [seats], fallback: [last]}
  last: {provider: openai, model: l, max_output_tokens: 90000}
mcp_servers: {files: {command: [python, files.py]}}
tools:
  read: {mcp: files, effect: read}
  refund: {handler: "t:refund", limits: [{name: lock, key: "{{ args.id }}"}], approval: {when: "{{ args.n > 5 }}"}}
webhooks: {ops: {url: "https://example.com/hook", secret_env: HOOK_SECRET}}
roles:
  writer: {model: small, prompt: "Say {{ this ${and", tools: [read], delegates: [clerk]}
  clerk: {handler: "r:clerk", tools: [refund], guards: {input: [injection, {role: judge}]}}
  judge: {handler: "r:judge"}
  spare: {handler: "r:spare"}
  undoer: {handler: "r:undoer"}
  idle: {handler: "r:idle"}
workflows:
  answer:
    budget: {tokens: 5000}
    steps:
      draft: {role: writer, on_error: human}
      ask: {human: {question: "Send {{ steps.draft.output }}?", output: {type: boolean}}}
  outer:
    steps: {child: {workflow: answer, on_error: {role: spare}, undo: {role: undoer}}}
"""
DATA = read_yaml(SAMPLE).data
ASK, DRAFT = "workflows.answer.steps.ask", "workflows.answer.steps.draft"


def parse(text: str = SAMPLE) -> MeshDocument:
    return parse_mesh(text, filename="m", environ={}, needs=lambda path: False)


def changed(place: str, written: str) -> str:
    data = copy.deepcopy(DATA)
    value_at(data, tuple(filter(None, place.split(".")))).update(read_yaml("{" + written + "}").data)
    return json.dumps(data)


def refusal(text: str) -> str:
    with pytest.raises(InvalidMesh) as caught:
        parse(text)
    return str(caught.value)


@pytest.mark.parametrize(
    ("place", "written", "expected"),
    [
        ("roles.writer", "handler: 'a:b'", "has handler and model. Give it exactly one"),
        ("roles.idle", "handler: null", "has no handler or model"),
        ("roles.writer", "prompt: null", "has no prompt or prompt_file"),
        ("roles.writer", "prompt_file: p.md", "has prompt and prompt_file"),
        ("roles.idle", "output: 'a:B'", "has `output` but no `model`"),
        ("roles.writer", "model: smal", "unknown model 'smal'. Did you mean 'small'?"),
        ("roles.writer", "tools: [reed]", "unknown tool 'reed'"),
        ("roles.writer", "tools: [read, read]", "repeats 'read'"),
        ("roles.writer", "delegates: [clerc]", "unknown role 'clerc'"),
        ("roles", "read: {handler: 'a:b', tools: [read], delegates: [read]}", "both a tool and a delegate"),
        ("roles.writer", "output: Reply", "like roles:Reply"),
        ("roles.writer", "input: {$ref: other.json}", "Nothing is fetched"),
        ("roles.writer", "evidence: required", "needs `evidence` in the output of role 'writer', which is text"),
        ("roles.writer", "min_confidence: 0.5, output: {type: object}", "Add `confidence` under"),
        ("roles.writer", "limits: [rate]", "as its model 'small' does, so each call would count twice"),
        ("roles", "big: {model: big, prompt: p, limits: [rate]}", "would not count the role's model calls"),
        ("roles.writer", "limits: [lock]", "while tool 'refund' waits for one"),
        ("roles.writer", "limits: [seats]", "while model 'big' waits for one"),
        ("roles.idle", "limits: [lock], delegates: [idle]", "while role 'idle' waits for one"),
        ("roles.idle", "limits: [lock], guards: {output: [{role: clerk}]}", "can deadlock"),
        ("roles.idle", "guards: {output: [{role: idle}]}", "role 'idle' is its own guard"),
        ("roles.judge", "guards: {output: [{role: clerk}]}", "clerk -> judge -> clerk"),
        ("roles.idle", "guards: {output: [{role: juge}]}", "Did you mean 'judge'?"),
        ("roles.idle", "guards: {output: [{}]}", "exactly one of check, handler, role"),
        ("roles.idle", "guards: {output: [injecton]}", "Did you mean 'injection'?"),
        ("roles.idle", "guards: {output: [{role: judge, action: human}]}", "has `action` but no `check`"),
        ("models.small", "base_url: null", "is openai-compatible but has no base_url"),
        ("models.small", "base_url: 'localhost:11434'", "not an http or https address"),
        ("models.small", "fallback: [small]", "falls back to itself"),
        ("models.small", "fallback: [bigg]", "unknown model 'bigg'"),
        ("models.small", "limits: [rat]", "unknown limit 'rat'"),
        ("models.small", "limits: [{name: rate, tokens: 5}]", "a model call reserves its own"),
        ("models.small", "context_window: 4096", "leaves none of context_window"),
        ("models.small", "max_tokens: 5", "Did you mean 'max_output_tokens'?"),
        ("models.last", "limits: [rate]", "is 90,000, more than limits.rate.tokens_per_minute"),
        ("models.big", "max_output_tokens: 6000", "is 5,000, less than models.big.max_output_tokens"),
        ("tools.read", "handler: 'a:b'", "has handler and mcp"),
        ("tools.read", "mcp: file", "unknown MCP server 'file'"),
        ("tools.refund", "approval: {when: args.n > 5}", "when is plain text"),
        ("tools.refund", "approval: {when: '{{ input.n }}'}", "see only args"),
        ("tools.refund", "limits: [{name: lock, key: '{{ input.n }}'}]", "see only args"),
        ("mcp_servers.files", "url: 'http://localhost'", "has command and url"),
        ("webhooks.ops", "secret_env: null", "a json webhook with no secret_env"),
        ("workflows.answer", "budget: {}", "budget caps nothing"),
        (DRAFT, "min_confidence: 0.5", "needs `confidence`"),
        (ASK, "retries: 1", "is a human step, but has `retries`"),
        (ASK, "min_confidence: 0.5", "only a role or vote step"),
        (ASK, "human: {question: '{{ steps.drat.output }}'}", "unknown step 'drat'"),
        (ASK, "human: {question: q, output: {type: bool}}", "not valid JSON Schema"),
    ],
)
def test_names_the_mistake_once(place: str, written: str, expected: str) -> None:
    (mistake,) = refusal(changed(place, written)).splitlines()
    assert expected in mistake


@pytest.mark.parametrize(
    ("place", "written", "expected"),
    [
        ("models.small", "api_key_env: sk-hunter2", "looks like a secret"),
        ("models.small", "api_key_env: gsk_hunter2Ab3dE5fG7hJ9kL", "looks like a secret"),
        ("models.small", "api_key: hunter2", "name that in `api_key_env`"),
        ("webhooks.ops", "secret: hunter2", "name that in `secret_env`"),
        ("webhooks.ops", "url: example.com/hunter2", "not an http or https address"),
        ("webhooks.ops", "url: 'https://example.com/hunter2${'", "malformed variable"),
        ("webhooks", "ops: 'https://example.com/hunter2'", "It must be {url: ...}"),
        ("webhooks", "'https://example.com/hunter2': {}", "written as a key"),
        ("", "webhooks: 'https://example.com/hunter2'", "It must be an object"),
    ],
)
def test_a_secret_is_refused_without_being_echoed(place: str, written: str, expected: str) -> None:
    message = refusal(changed(place, written))
    assert expected in message
    assert "hunter2" not in message


@pytest.mark.parametrize(
    ("place", "written"),
    [
        ("models.small", "base_url: '${X}'"),
        ("models.small", "max_output_tokens: '${X}', context_window: 100"),
        ("models.small", "price: {input: '${X}', output: 1}"),
        ("models.big", "provider: '${X}'"),
        ("webhooks.ops", "url: '${X}', events: ['${X}', approval]"),
        ("webhooks.ops", "format: '${X}', secret_env: null"),
        ("mcp_servers.files", "command: [], url: '${X}'"),
        ("roles.writer", "model: '${X}'"),
        ("roles.idle", "guards: {input: [{check: '${X}'}]}"),
    ],
)
def test_an_unset_variable_fails_only_when_its_entry_is_required(place: str, written: str) -> None:
    document = parse(changed(place, written))
    document.require("models", "last")
    with pytest.raises(InvalidMesh, match=rf"^m:1: {place}\..* variable X, which is not set"):
        document.require(*place.split("."))


def test_prompts_stay_as_written() -> None:
    mesh = parse_mesh(SAMPLE, filename="m", environ={"PRICE": "1"}).mesh
    assert (mesh.instructions, mesh.roles["writer"].prompt) == ("Prices look like ${PRICE}.", "Say {{ this ${and")


def test_finds_what_a_workflow_and_a_model_reach() -> None:
    mesh = parse().mesh
    assert reachable_roles(mesh, "answer") == {"writer", "clerk", "judge"}
    assert reachable_roles(mesh, "outer") == {"writer", "clerk", "judge", "spare", "undoer"}
    assert model_chain(mesh, "small") == ["small", "big"]


def test_a_question_waits_for_the_steps_that_it_mentions() -> None:
    mesh = parse().mesh
    assert dependencies(mesh.workflows["answer"].steps["ask"], "ask") == {"draft"}
    assert 'on error: human"]\n    s1[/"ask<br>human"/]\n    s0 --> s1' in mermaid(mesh, "answer")


def test_the_editor_schema_accepts_the_sample() -> None:
    assert jsonschema_rs.Draft202012Validator(mesh_schema()).is_valid(DATA)


def test_a_checker_calls_the_value_by_its_name() -> None:
    with pytest.raises(InvalidInput, match=r"^args\.n: "):
        input_checker({"properties": {"n": {"type": "integer"}}}, "args")({"n": "x"})


def test_no_damage_gives_a_traceback() -> None:
    chance = random.Random(2)
    junk: list[Any] = [None, True, -1, "", "a-b", "{{", "${X}", "${", "http://[", [], ["${X}"], {}, {"role": {}}]
    refused = 0
    for _ in range(50):
        data = copy.deepcopy(DATA)
        for _ in range(3):
            path = chance.choice([path for path, _ in walk(data) if path])
            value_at(data, path[:-1])[path[-1]] = copy.deepcopy(chance.choice(junk))
        try:
            parse(json.dumps(data))
        except InvalidMesh:
            refused += 1
    assert refused > 40
