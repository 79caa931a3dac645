"""The support example from the command line, as its README runs it."""

import shutil

from tests.support.cluster import json_lines, rolemesh
from tests.support.paths import ROOT

EXAMPLE = ROOT / "examples" / "support"


def test_the_sample_tickets_are_triaged_in_order(tmp_path):
    folder = shutil.copytree(EXAMPLE, tmp_path / "support", ignore=shutil.ignore_patterns(".rolemesh"))
    done = rolemesh("run", "triage", "--inputs", "tickets.jsonl", "--json", cwd=folder, env={"SUPPORT_HISTORY": ""})
    assert done.returncode == 0, done.stderr
    tickets, outputs = (
        json_lines((folder / "tickets.jsonl").read_text()),
        [r["output"] for r in json_lines(done.stdout)],
    )
    assert len(outputs) == len(tickets)
    assert "lost-card" in outputs[0]["articles"]
    assert {output["needs_human"] for output in outputs} == {True, False}
    for ticket, output in zip(tickets, outputs, strict=True):
        assert output["needs_human"] == bool(output["reasons"])
        assert all(f"[help/{article}]" in output["reply"] for article in output["articles"])
        assert not output["articles"] or ticket["text"][:20] in output["reply"]
