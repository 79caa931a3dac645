"""Schemathesis sends what the OpenAPI description allows, and what it does not."""

import subprocess
import sys

import pytest

from tests.rolemesh.server.api.served_api import TOKENS, ended, submit
from tests.support.processes import until

CONFIG = """
[dictionaries.ids]
values = ["done", "dead", "dead.1", "asked.q1"]
[dictionaries.workflows]
values = ["echo"]
[parameters]
"path.id" = {dictionary = "ids", probability = 0.7}
"body.workflow" = {dictionary = "workflows", probability = 0.7}
"query.follow" = false
"query.wait" = 0
"query.path" = "do"
"path.name" = "half"
"""


@pytest.mark.slow
def test_no_request_gives_a_server_error_or_an_answer_outside_the_description(mesh, tmp_path):
    submit(mesh, "ask", id="asked")
    ended(mesh, submit(mesh, "echo", 1, id="done"))
    ended(mesh, submit(mesh, "half", "x", id="dead"))
    until(lambda: list(mesh.client.approvals()))
    (tmp_path / "schemathesis.toml").write_text(CONFIG)
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{mesh.url}/openapi.json", "--seed=1", "-n", "8"]
    command += ["--phases=fuzzing", "--checks=not_a_server_error,response_schema_conformance,status_code_conformance"]
    command += ["--header", f"Authorization: Bearer {TOKENS.write}", "--generation-database=none"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert 'route="/v1/runs/{id}/export",status="200"' in mesh.api.get("/metrics").text
