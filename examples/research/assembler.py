"""Makes the report. Its order is the outline's, whichever section was written first."""

import re

from contracts import Citation, Outline, Rejection, Section
from pydantic import BaseModel

_MARKER = re.compile(r"\s*\[S\d+(?:,\s*S\d+)*\]")
_MARKUP = re.compile(r"[\\`*_\[\]<>#&]")
_UNUSED = {"relevant": "not cited", "irrelevant": "not relevant", "unread": "could not be read"}


class Source(BaseModel):
    id: str
    title: str
    status: str


class Material(BaseModel):
    question: str
    outline: Outline
    sections: list[Section]
    """One for each section of the outline, or none if no source was usable."""
    sources: list[Source]
    set_aside: list[Rejection]


class Report(BaseModel):
    answered: bool
    report: str
    evidence: list[Citation]
    sources: dict[str, str]
    """For each source, whether it was cited, or why not."""


def assemble(material: Material) -> Report:
    parts = [f"# {_plain(material.question)}"]
    for topic, section in zip(material.outline.sections, material.sections, strict=False):
        # Markers come from the checked evidence. Those that the writer typed are unchecked.
        markers = ", ".join(dict.fromkeys(citation.source for citation in section.evidence))
        parts += [f"## {_plain(topic.heading)}", f"{_plain(_MARKER.sub('', section.text))} [{markers}]"]
    if not material.sections:
        parts.append("No source gave a usable answer.")

    evidence = [citation for section in material.sections for citation in section.evidence]
    known = {citation.source: "cited" for citation in evidence}
    known |= {rejection.source: f"set aside: {rejection.reason}" for rejection in material.set_aside}
    outcomes = {source.id: known.get(source.id, _UNUSED[source.status]) for source in material.sources}
    listed = [f"- [{source.id}] {_plain(source.title)} ({_plain(outcomes[source.id])})" for source in material.sources]
    parts += ["## Sources", "\n".join(listed)]
    return Report(
        answered=bool(material.sections), report="\n\n".join(parts) + "\n", evidence=evidence, sources=outcomes
    )


def _plain(text: str) -> str:
    """Return the text as one line, escaped so that Markdown finds no heading, image or HTML in it."""
    return _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))
