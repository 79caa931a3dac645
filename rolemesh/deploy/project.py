"""Write the deployment files beside a mesh file. Only what Rolemesh generates is ever replaced."""

import re
import secrets
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

from rolemesh.deploy.compose import GENERATED_HEADER, compose_file
from rolemesh_protocol.errors import InvalidInput

_DOCKERFILE = """\
# Build the base image once, in Rolemesh's own source: docker build -t rolemesh:{version} .
ARG BASE=rolemesh:{version}
FROM $BASE
USER root
COPY requirements.txt /app/
RUN pip install --no-cache-dir --requirement requirements.txt
COPY --chown=10001:10001 . /app
USER 10001:10001
"""
_VALUES = """\
# helm upgrade --install NAME ./helm --values values.yaml --set-file mesh=mesh.yaml --set image=REPOSITORY:TAG
# Each role of the mesh gets a Deployment. helm/values.yaml explains all keys.
workers:
  secrets: []  # Secrets that hold provider keys
roles: {}  # only those that differ, such as {scorer: {replicas: 4}}
"""
_IGNORED = {
    ".gitignore": (".env", "workers.env"),
    ".dockerignore": (".env", "workers.env", ".git", ".venv", ".rolemesh", "**/__pycache__", "helm", "values.yaml"),
}
_PASSWORDS = ("ROLEMESH_REDIS_PASSWORD", "ROLEMESH_API_TOKEN", "GRAFANA_PASSWORD")


@dataclass
class DeploymentFiles:
    written: list[str] = field(default_factory=list)
    foreign: list[str] = field(default_factory=list)
    """What was left alone because something else has its name."""


def chart_folder() -> Path:
    """A wheel carries the chart inside this package. A checkout has it at the top."""
    here = Path(__file__).parent
    return here / "helm" if (here / "helm").is_dir() else here.parents[1] / "helm"


def write_deployment(mesh_file: Path) -> DeploymentFiles:
    compose = compose_file(
        mesh_file, build={"context": "."}, monitoring="./helm/monitoring", refresh="rolemesh deployment"
    )
    folder = _Folder(mesh_file.parent)
    try:
        folder.generate(
            "docker-compose.yml", {"docker-compose.yml": compose}, "docker-compose.yml", f"^{GENERATED_HEADER}"
        )
        folder.generate("helm", _texts(chart_folder(), "helm"), "helm/Chart.yaml", "^name: rolemesh$")
        folder.offer("Dockerfile", _DOCKERFILE.format(version=version("rolemesh")))
        folder.offer("requirements.txt", "# What your handlers import, besides Rolemesh.\n")
        folder.offer("values.yaml", _VALUES)
        for name, patterns in _IGNORED.items():  # before there is a secret to leak
            folder.complete(name, {f"^{re.escape(pattern)}$": pattern for pattern in patterns})
        folder.offer("workers.env", "# Provider keys, and what else only workers may see: NAME=value\n", mode=0o600)
        lines = {rf"^(export )?{name}\s*=": f"{name}={secrets.token_hex(24)}" for name in _PASSWORDS}
        folder.complete(".env", lines, mode=0o600)
    except OSError as error:
        raise InvalidInput(f"cannot write {error.filename or mesh_file.parent}: {error.strerror}") from None
    return folder.outcome


def _texts(path: Path, name: str) -> dict[str, str]:
    """Follows links, as Helm does."""
    if path.is_file():
        return {name: path.read_text("utf-8")}
    return {key: text for inner in path.glob("[!.]*") for key, text in _texts(inner, f"{name}/{inner.name}").items()}


class _Folder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.outcome = DeploymentFiles()

    def generate(self, name: str, texts: dict[str, str], witness: str, mark: str) -> None:
        """Bring a file or folder up to date, if it is new or its `witness` has the `mark`."""
        if (self._path / name).exists() and not re.search(mark, self._read(witness), re.MULTILINE):
            self.outcome.foreign.append(name)
        elif stale := {file: text for file, text in texts.items() if self._read(file) != text}:
            for file, text in stale.items():
                (self._path / file).parent.mkdir(parents=True, exist_ok=True)
                (self._path / file).write_text(text, "utf-8")
            self.outcome.written.append(name)

    def offer(self, name: str, text: str, mode: int = 0o666) -> None:
        """A file that is the user's from then on."""
        if not (self._path / name).exists():
            (self._path / name).touch(mode)
            (self._path / name).write_text(text, "utf-8")
            self.outcome.written.append(name)

    def complete(self, name: str, lines: dict[str, str], mode: int = 0o666) -> None:
        """Append each line whose pattern the file does not have."""
        text = self._read(name)
        if missing := [line for pattern, line in lines.items() if not re.search(pattern, text, re.MULTILINE)]:
            (self._path / name).touch(mode)
            with (self._path / name).open("a", encoding="utf-8") as file:
                file.write("\n" * bool(text and not text.endswith("\n")) + "\n".join(missing) + "\n")
            self.outcome.written.append(name)

    def _read(self, name: str) -> str:
        file = self._path / name
        return file.read_text("utf-8", "replace") if file.is_file() else ""
