"""The files that `init` starts a project with: the starter, or one of the examples."""

import json
import os
import re
from enum import StrEnum
from pathlib import Path

from rolemesh.cli.options import DEFAULT_MESH

_PACKAGE = Path(__file__).parents[1]
_SOURCES = (".py", ".yaml", ".md", ".csv", ".jsonl", ".gitignore")


class ProjectTemplate(StrEnum):
    STARTER = "starter"
    WRITER = "writer"
    RESEARCH = "research"
    SPEC_TO_CODE = "spec_to_code"
    SUPPORT = "support"


FIRST_RUN = {
    ProjectTemplate.STARTER: "rolemesh run digest --inputs inputs.jsonl",
    ProjectTemplate.WRITER: "rolemesh run write --inputs inputs.jsonl  # needs a model: see README.md",
    ProjectTemplate.RESEARCH: "rolemesh run research --inputs inputs.jsonl  # needs a model: see README.md",
    ProjectTemplate.SPEC_TO_CODE: "rolemesh run spec_to_code --inputs inputs.jsonl  # needs a model: see README.md",
    ProjectTemplate.SUPPORT: "rolemesh run triage --inputs tickets.jsonl",
}


def template_files(template: ProjectTemplate, name: str, mesh_file: str) -> dict[str, str]:
    """Texts by relative path, for a mesh of this name in a file of this name."""
    texts = _read(_folder(template))
    mesh = re.sub(r"(?m)^name: .*", f'name: "{name}"', texts.pop(DEFAULT_MESH.name), count=1)
    for file, text in texts.items():
        if file == "README.md":  # Its commands now run in the project's own folder.
            texts[file] = re.sub(rf"cd examples/{template}\n|examples/{template}/", "", text)
        elif file.endswith(".py"):
            texts[file] = text.replace(json.dumps(DEFAULT_MESH.name), json.dumps(mesh_file, ensure_ascii=False))
    return texts | {mesh_file: f"# yaml-language-server: $schema=mesh.schema.json\n{mesh}"}


def _folder(template: ProjectTemplate) -> Path:
    """A wheel carries the examples inside this package. A checkout has them at the top."""
    if template is ProjectTemplate.STARTER:
        return _PACKAGE / "starter"
    return (_PACKAGE if (_PACKAGE / "examples").is_dir() else _PACKAGE.parent) / "examples" / template


def _read(root: Path) -> dict[str, str]:
    """Without what running an example in a checkout leaves behind."""
    texts = {}
    for folder, inner, names in os.walk(root):
        inner[:] = [name for name in inner if name != "build" and not name.startswith(".")]
        for file in (Path(folder, name) for name in names if name.endswith(_SOURCES)):
            texts[file.relative_to(root).as_posix()] = file.read_text("utf-8")
    return texts
