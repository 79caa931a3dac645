"""The Compose file at the top of the repository. Run this module to write it again."""

from pathlib import Path

from rolemesh.deploy.compose import compose_file

ROOT = Path(__file__).parents[2]
SUPPORT = ROOT / "examples" / "support"
REFRESH = "python -m tests.rolemesh.deploy.root_compose"


def support_compose():
    build = {"context": ".", "target": "support"}
    return compose_file(SUPPORT / "mesh.yaml", build=build, monitoring="./monitoring", refresh=REFRESH)


if __name__ == "__main__":
    (ROOT / "docker-compose.yml").write_text(support_compose(), "utf-8")
