"""This module reads the files that `rolemesh init` starts a project with: the starter, or one of the examples."""

import json
import os
import re
from enum import StrEnum
from pathlib import Path

from rolemesh.cli.options import DEFAULT_MESH

_PACKAGE = Path(__file__).parents[1]
_SOURCES = (".py", ".yaml", ".md", ".csv", ".jsonl", ".gitignore", "requirements.txt")
_LINK_TO_MANUAL = re.compile(r"\[([^\]]+)\]\(\.\./\.\./([^)#]+)[^)]*\)")


class ProjectTemplate(StrEnum):
    """The projects that `rolemesh init --template` offers."""

    STARTER = "starter"
    WRITER = "writer"
    RESEARCH = "research"
    SPEC_TO_CODE = "spec_to_code"
    SUPPORT = "support"
    COMPETITORS = "competitors"
    FRAMEWORKS = "frameworks"


FIRST_RUN = {
    ProjectTemplate.STARTER: "rolemesh run digest --inputs inputs.jsonl",
    ProjectTemplate.WRITER: "rolemesh run write --inputs inputs.jsonl  # needs a model: see README.md",
    ProjectTemplate.RESEARCH: "rolemesh run research --inputs inputs.jsonl  # needs a model: see README.md",
    ProjectTemplate.SPEC_TO_CODE: "rolemesh run spec_to_code --inputs inputs.jsonl  # needs a model: see README.md",
    ProjectTemplate.SUPPORT: "rolemesh run triage --inputs tickets.jsonl",
    ProjectTemplate.COMPETITORS: "rolemesh run report --inputs inputs.jsonl  # needs a model: see README.md",
    ProjectTemplate.FRAMEWORKS: "rolemesh run complaint --inputs inputs.jsonl  # first see README.md",
}


def template_files(template: ProjectTemplate, name: str, mesh_file: str, package: Path = _PACKAGE) -> dict[str, str]:
    """Return the files' texts by relative path, for a mesh called `name` in a file called `mesh_file`."""
    texts = _read(_folder(template, package))
    mesh = re.sub(r"(?m)^name: .*", f'name: "{name}"', texts.pop(DEFAULT_MESH.name), count=1)
    for file, text in texts.items():
        if file == "README.md":  # In a new project, the README's commands run in the project's own folder.
            local = re.sub(rf"cd examples/{template}\n|examples/{template}/", "", text)
            texts[file] = _LINK_TO_MANUAL.sub(r"\1 (`\2` in Rolemesh's source)", local)
        elif file.endswith(".py"):
            texts[file] = text.replace(json.dumps(DEFAULT_MESH.name), json.dumps(mesh_file, ensure_ascii=False))
    return texts | {mesh_file: f"# yaml-language-server: $schema=mesh.schema.json\n{mesh}"}


def _folder(template: ProjectTemplate, package: Path) -> Path:
    """In a wheel the examples are inside the package. In a checkout they are beside it."""
    if template is ProjectTemplate.STARTER:
        return package / "starter"
    return (package if (package / "examples").is_dir() else package.parent) / "examples" / template


def _read(root: Path) -> dict[str, str]:
    """Read a template's source files. Whatever running the example in a checkout has left there is skipped."""
    texts = {}
    for folder, inner, names in os.walk(root):
        inner[:] = [name for name in inner if name != "build" and not name.startswith(".")]
        for file in (Path(folder, name) for name in names if name.endswith(_SOURCES)):
            texts[file.relative_to(root).as_posix()] = file.read_text("utf-8")
    return texts
