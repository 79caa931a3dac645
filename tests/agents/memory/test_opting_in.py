"""What `check` refuses, and that a mesh which asks for no memory has none."""

import subprocess
import sys

import pytest

from rolemesh_protocol.errors import InvalidMesh
from rolemesh_protocol.mesh.parsing.parser import parse_mesh

MESH = """
name: m
models:
  mini: {provider: onnx, model: mini}
  claude: {provider: anthropic, model: c}
memories:
  notes: {NOTES}
roles:
  a: {handler: "x:y", ROLE}
  b: {handler: "x:y", memory: {turns: 2}}
workflows:
  w:
    board: {plan: {owner: b}}
    steps: {s: {role: a, STEP}}
"""


@pytest.mark.parametrize(
    ("notes", "role", "step", "message"),
    [
        ("", "memory: {turns: 1}", "cache: 1h", "has `cache`, but role 'a' has `memory`"),
        ("", "memory: {read: [notes]}", "on_error: cached", "has `on_error: cached`, but role 'a' has `memory`"),
        ("", "delegates: [b]", "cache: 1h", "role 'b' has `memory`"),
        ("", "reads: [plan]", "on_error: cached", "role 'a' uses the board"),
        ("", "memory: {write: [note]}", "", "unknown namespace 'note'"),
        ("", "memory: {}", "", "asks for nothing"),
        ("", "memory: {turns: 1, summary_model: mini}", "", "gives only embeddings"),
        ("scope: metadata.customer", "", "", "all runs would share"),
        ("scope: '{{ input.customer }}'", "", "", "uses 'input'"),
        ("embeddings: claude", "", "", "provider anthropic gives none"),
        ("", "guards: {output: [{check: relevance}]}", "", "has no `embeddings`"),
        ("", "guards: {input: [{check: relevance, embeddings: mini}]}", "", "Move it under `output`"),
    ],
)
def test_a_mistake_is_named(notes, role, step, message):
    text = MESH.replace("NOTES", notes).replace("ROLE", role).replace("STEP", step)
    with pytest.raises(InvalidMesh, match=message):
        parse_mesh(text, filename="mesh.yaml", environ={})


PLAIN = """
import sys, redis
from rolemesh.testing import Harness, ScriptedModel

with Harness(models={"chat": ScriptedModel("Hi.")}) as mesh:
    mesh.call("a", "Hello", thread="t")
    stored = redis.Redis.from_url(mesh.redis_url).keys("m:turns:*")
print(stored)
memory = ("rolemesh_agents.memory", "rolemesh_broker.store.worker.memory")
print([name for name in sys.modules if name.startswith(memory)])
"""


def test_a_mesh_that_asks_for_nothing_stores_and_imports_nothing(tmp_path):
    mesh = "{name: m, models: {chat: {provider: openai, model: c}}, roles: {a: {model: chat, prompt: Help.}}}"
    (tmp_path / "mesh.yaml").write_text(mesh)
    done = subprocess.run([sys.executable, "-c", PLAIN], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-2:] == ["[]", "[]"]
