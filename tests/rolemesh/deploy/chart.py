"""Runs Helm on the chart, and reads the objects that it renders."""

import json
import subprocess

from ruamel.yaml import YAML

from tests.support.external import program
from tests.support.paths import ROOT

CHART = ROOT / "helm"
LONG = "a" * 63
ROLES = ["plain", "two_words", "Plain", "_plain", "plain_", "__", "no", "y", f"{LONG}1", f"{LONG}2"]
AWKWARD = (
    '# 中文, a tab\t, and {{ fail "evaluated" }}\n'
    "name: ${MESH_NAME:-Odd_Mesh}\n"
    "models: {small: {model: m, provider: openai, api_key_env: HOUSE_KEY}}\n"
    "roles:\n"
    "  plain: {handler: 'roles:work', concurrency: '${SLOTS:-4}', description: \"one\\n, no: two\"}\n"
    + "".join(f"  {role}: {{handler: 'roles:work'}}\n" for role in ROLES[1:])
    + 'workflows: {w: {steps: {s: {role: plain, input: "{{ input.text }}"}}}}\n\n'
)


def helm(folder, *words, mesh=AWKWARD, values=None):
    """Helm's only cluster is the one in the folder's kubeconfig, if there is one."""
    (folder / "mesh.yaml").write_text(mesh, "utf-8")
    (folder / "given.json").write_text(json.dumps({"image": "mine:1"} | (values or {})))
    command = [program("helm"), *words, "--set-file", "mesh=mesh.yaml", "--values", "given.json"]
    env = {"HOME": str(folder), "KUBECONFIG": str(folder / "kubeconfig")}
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, encoding="utf-8")


def render(folder, release="shop", chart=CHART, **given):
    done = helm(folder, "template", release, chart, **given)
    assert done.returncode == 0, done.stderr
    return Objects(filter(None, YAML(typ="safe").load_all(done.stdout)))


class Objects(list):
    def of(self, kind):
        return {item["metadata"]["name"]: item for item in self if item["kind"] == kind}

    def running(self, *words):
        """The Deployment of a command."""
        [found] = [item for item in self.of("Deployment").values() if container(item)["args"][1:-4] == list(words)]
        return found


def pod(workload):
    return workload["spec"]["template"]["spec"]


def container(workload):
    return pod(workload)["containers"][0]


def variables(workload):
    return {entry["name"]: entry.get("valueFrom") or entry["value"] for entry in container(workload)["env"]}
