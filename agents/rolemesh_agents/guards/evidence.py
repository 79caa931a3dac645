"""This module checks `evidence: required`: sources, quotes and numbers must come from what the task received.

This shows that the words and figures are there. It cannot show that they support the answer.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from rolemesh_agents.guards.numbers import claimed_numbers
from rolemesh_agents.guards.quotes import normalised_quote
from rolemesh_agents.guards.sources import INPUT, Sources, fields, scalar_text, source_name
from rolemesh_protocol.wording import shorten

MAX_PROBLEMS = 20

_CITATION_FORM = '{"source": ..., "quote": ...}'
_NOT_CLAIMS = ("confidence", "evidence")


def check_evidence(
    output: Any,
    citations: Sequence[Any],
    task_input: Any,
    tool_results: Sequence[tuple[str, Any]],
    copied: Collection[tuple[str, str]] = (),
) -> list[str]:
    """The problems, in words to send back to the model. `tool_results` pairs each tool's name with a result.

    `copied` holds the sources and quotes that code has copied, which are not searched for.
    """
    sources = Sources(task_input, tool_results)
    if not citations:
        return [f"There are no citations. Give at least one in `evidence`, as {_CITATION_FORM}. {_choices(sources)}"]
    problems = []
    cited = {INPUT}
    for number, citation in enumerate(citations, 1):
        if not isinstance(citation, Mapping) or not source_name(citation.get("source")):
            problems.append(f"Citation {number} names no source. Write it as {_CITATION_FORM}.")
            continue
        name = source_name(citation["source"])
        shown = _quoted(scalar_text(citation["source"]))
        if name not in sources.names:
            problems.append(f"Citation {number} names {shown}, which you were not given. {_choices(sources)}")
            continue
        cited.add(name)
        quote = scalar_text(citation.get("quote"))
        if (scalar_text(citation["source"]), quote) in copied:
            continue
        if not (wanted := normalised_quote(quote)):
            problems.append(f"Citation {number} has no quote. Copy the words of {shown} that you rely on.")
        elif not sources.contains(name, wanted):
            problems.append(
                f"Citation {number} quotes {_quoted(quote)}, which is not in {shown}. "
                "Copy whole words exactly, from one field of that source, leaving nothing out between them."
            )
    if len(problems) > MAX_PROBLEMS:
        problems[MAX_PROBLEMS:] = [f"{len(problems) - MAX_PROBLEMS} more citations have problems."]
    return problems + _check_numbers(output, sources, cited)


def _check_numbers(output: Any, sources: Sources, cited: set[str]) -> list[str]:
    if isinstance(output, Mapping):
        output = {key: value for key, value in output.items() if key not in _NOT_CLAIMS}
    claimed = dict.fromkeys(claimed_numbers(fields(output), sources.names, cited))
    known = sources.numbers(cited) if claimed else set()
    return [
        f"The number {shorten(format(number, 'f'))} is not in the input or in a source that you cite. "
        "Cite the source that states it, or leave it out."
        for number in [number for number in claimed if number not in known][:MAX_PROBLEMS]
    ]


def _choices(sources: Sources) -> str:
    return f"You can cite, for example, {', '.join(map(_quoted, sources.examples))}."


def _quoted(text: str) -> str:
    return json.dumps(shorten(text, 120), ensure_ascii=False)
