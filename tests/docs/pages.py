"""The project's Markdown pages, cut into fenced blocks and prose."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from textwrap import dedent

ROOT = Path(__file__).parents[2]
_FENCE = re.compile(r"^(?P<fence> *`{3,})(?P<info>[^\n`]*)\n(?P<text>.*?)^(?P=fence)$", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Block:
    where: str
    language: str
    marks: dict[str, str]
    text: str

    @property
    def exempt(self):
        return bool(self.marks.get("skip"))


@dataclass(frozen=True)
class Page:
    name: str

    @property
    def path(self):
        return ROOT / self.name

    @property
    def text(self):
        return self.path.read_text("utf-8")

    @property
    def prose(self):
        return _FENCE.sub("", self.text)

    @property
    def blocks(self):
        text, found = self.text, []
        for match in _FENCE.finditer(text):
            language, *marks = shlex.split(match["info"]) or [""]
            line = text.count("\n", 0, match.start()) + 1
            named = dict(mark.partition("=")[::2] for mark in marks)
            found.append(Block(f"{self.name}:{line}", language, named, dedent(match["text"])))
        return found

    @property
    def links(self):
        return re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", self.prose))

    @property
    def anchors(self):
        headings = re.findall(r"^#+ (.+)", self.prose, re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    def section(self, heading):
        """The text under a heading, up to the next heading."""
        return re.split(r"^#+ ", re.split(rf"^#+ {re.escape(heading)}\n", self.prose, flags=re.M)[1], flags=re.M)[0]


def _is_ours(path):
    return not any(part.startswith(".") or part in ("tests", "dist") for part in path.relative_to(ROOT).parts)


_FOLDERS = [folder for folder in ROOT.iterdir() if folder.is_dir() and _is_ours(folder)]
_PATHS = {*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *(p for f in _FOLDERS for p in f.rglob("README.md"))}
PAGES = [Page(str(path.relative_to(ROOT))) for path in sorted(_PATHS) if _is_ours(path)]
