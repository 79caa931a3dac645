"""Generates the Compose file in the repository's root. Run this module to write that file again."""

from rolemesh.deploy.compose import compose_file
from tests.support.paths import ROOT

SUPPORT = ROOT / "examples" / "support"
REFRESH = "python -m tests.rolemesh.deploy.root_compose"


def support_compose():
    build = {"context": ".", "target": "support"}
    return compose_file(SUPPORT / "mesh.yaml", build=build, monitoring="./monitoring", refresh=REFRESH)


if __name__ == "__main__":
    (ROOT / "docker-compose.yml").write_text(support_compose(), "utf-8")
