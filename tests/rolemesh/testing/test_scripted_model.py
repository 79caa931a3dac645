"""A user's test of a model role, with no provider and no key."""

import pytest

from rolemesh import RunFailed
from rolemesh.testing import Harness, ScriptedModel, tool_call
from tests.support.cluster import write_project

MESH = """
    name: scripted
    models:
      small: {model: small, base_url: "${UNSET_URL}", api_key_env: UNSET_KEY}
      large: {model: large, base_url: "${UNSET_URL}"}
    tools:
      find: {handler: "tools:find", effect: read}
    roles:
      writer: {model: small, prompt: Write., tools: [find], output: {type: object}}
      thinker: {model: large, prompt: Think.}
"""


def test_replies_come_in_order_and_no_other_model_is_called(tmp_path):
    model = ScriptedModel(
        [tool_call("find", name="a"), tool_call("find", name="b")], lambda chat: "Not JSON.", {"found": 2}
    )
    with Harness(write_project(tmp_path, MESH), models={"small": model}, tools={"find": lambda name: name * 3}) as mesh:
        result = mesh.call("writer", "Go.")
        assert result.output == {"found": 2}
        assert result.usage.tokens > 0
        assert [text.split("\n")[1] for text in model.chats[1].turns[-1].texts] == ["aaa", "bbb"]
        with pytest.raises(RunFailed, match="no reply for its call number 4"):
            mesh.call("writer", "Go.")
        with pytest.raises(RunFailed, match="model large is not scripted"):
            mesh.call("thinker", "Go.")
