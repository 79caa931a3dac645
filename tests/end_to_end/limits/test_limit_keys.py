"""A limit whose `key` cannot be evaluated fails its task at once, whatever takes the limit."""

import pytest

from rolemesh import RunFailed
from tests.support.live_mesh import calling, live_mesh
from tests.support.provider import call

MESH = """
    name: keys
    limits:
      account: {concurrency: 1}
    models:
      free: {model: main, base_url: URL}
      limited: {model: main, base_url: URL, limits: [{name: account, key: "{{ input.account }}"}]}
    tools:
      look: {handler: "t:look", effect: read, limits: [{name: account, key: "{{ args.account }}"}]}
    roles:
      by_role: {model: free, prompt: Work., limits: [{name: account, key: "{{ input.account }}"}]}
      by_model: {model: limited, prompt: Work.}
      by_tool: {model: free, prompt: Work., tools: [look]}
"""


def test_a_failing_key_is_an_expression_error_that_names_the_limit_and_is_not_retried(tmp_path):
    with live_mesh(tmp_path, MESH, tools={"look": lambda: "seen"}) as mesh:
        mesh.script(calling(call("look")))
        for role in ("by_role", "by_model", "by_tool"):
            with pytest.raises(RunFailed, match=r"the key for limit account: in `.*account is missing") as caught:
                mesh.call(role, {})
            assert caught.value.code == "expression_error"
            assert mesh.client.get(caught.value.run.id).steps()[0].attempts <= 1
