"""Writes each run's files to a folder of its own."""

from pathlib import Path
from urllib.parse import quote

from contracts import Files
from pydantic import BaseModel

from rolemesh import Context

BUILD = Path(__file__).resolve().parent / "build"  # pytest skips this name, so it runs nothing there by accident


class Project(BaseModel):
    code: Files
    tests: Files


class Saved(BaseModel):
    folder: str
    files: list[str]


def save(project: Project, ctx: Context) -> Saved:
    """`Files` has checked the paths. A second attempt writes the same files again."""
    folder = BUILD / f"run-{quote(ctx.run_id, safe='')}"
    parts = {"src": project.code, "tests": project.tests}
    texts = {f"{name}/{file.path}": file.content for name, part in parts.items() for file in part.files}
    for path, text in texts.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text, "utf-8")
    return Saved(folder=str(folder), files=sorted(texts))
