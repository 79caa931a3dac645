"""init --template."""

import json
import shutil
import sys

import pytest

from rolemesh.cli import templates
from rolemesh.cli.templates import FIRST_RUN, ProjectTemplate
from tests.support.paths import ROOT

EXAMPLES = ROOT / "examples"


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The examples have modules of the same names."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path / "mine"
    for name, module in list(sys.modules.items()):
        if (vars(module).get("__file__") or "").startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.mark.parametrize("template", ProjectTemplate)
def test_each_template_passes_check_with_no_warning(cli, project, template):
    made = cli("init", project, "--template", template)
    assert made.status == 0, made.err
    done = cli("check", "--json", "--mesh", project / "mesh.yaml")
    assert done.status == 0, done.err
    [checked] = done.lines
    assert (checked["id"], checked["warnings"]) == ("mine", [])
    _, _, workflow, _, inputs, *_ = FIRST_RUN[template].split()
    assert workflow in checked["workflows"]
    assert [json.loads(line) for line in (project / inputs).read_text("utf-8").splitlines()]


def test_every_example_is_a_template():
    assert {file.parent.name for file in EXAMPLES.glob("*/mesh.yaml")} == {*ProjectTemplate} - {ProjectTemplate.STARTER}


def test_what_a_run_left_in_an_example_is_not_copied(tmp_path):
    used = shutil.copytree(EXAMPLES / "writer", tmp_path / "examples/writer", ignore=shutil.ignore_patterns(".*"))
    for name in ("build/run-1/app.py", ".rolemesh/runs.jsonl", "refunds.db", ".env"):
        (used / name).parent.mkdir(parents=True, exist_ok=True)
        (used / name).touch()
    texts = templates.template_files(ProjectTemplate.WRITER, "mine", "team.yaml", package=tmp_path / "rolemesh")
    assert texts.keys() == {"README.md", "inputs.jsonl", "team.yaml"}
    assert "examples/" not in texts["README.md"]
