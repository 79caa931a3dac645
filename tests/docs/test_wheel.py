"""The wheel works away from the checkout, with only the dependencies that it declares."""

import shutil
import subprocess
import sys

import pytest

from tests.docs.pages import ROOT
from tests.support.cluster import clean_environment, json_lines


@pytest.mark.skipif(not shutil.which("uv"), reason="needs uv")
@pytest.mark.slow
def test_the_installed_wheel_starts_a_project_that_runs(tmp_path):
    env = clean_environment(VIRTUAL_ENV=str(tmp_path / "venv"), PYTHONPATH="", PYTHONDONTWRITEBYTECODE="")

    def run(*command, cwd=tmp_path):
        done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, encoding="utf-8")
        assert done.returncode == 0, done.stderr
        return done.stdout

    run("uv", "build", "--wheel", "--out-dir", tmp_path, ROOT)
    run("uv", "venv", "--python", sys.executable, "venv")
    run("uv", "pip", "install", *tmp_path.glob("*.whl"))
    rolemesh = tmp_path / "venv/bin/rolemesh"
    run(rolemesh, "init", "demo")
    runs = json_lines(run(rolemesh, "run", "digest", "--inputs", "inputs.jsonl", "--json", cwd=tmp_path / "demo"))
    assert [each["output"]["sentences"] for each in runs] == [3, 3]
    run(rolemesh, "init", "desk", "--template", "support")
    assert (tmp_path / "desk/help/refunds.md").is_file()
