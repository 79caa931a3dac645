"""The command `eval` scores a workflow on cases or compares two, and prints the report."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rolemesh.cli.commands.submit import Tenant, Timeout, Workflow
from rolemesh.cli.options import DEFAULT_MESH, Encoding, Json, MeshFile, Sheet, json_option
from rolemesh.cli.output import FAILED, as_json, print_data, print_note, shorten, write_file
from rolemesh_protocol.errors import InvalidInput
from rolemesh_protocol.wording import count

if TYPE_CHECKING:
    from rolemesh.evaluation.report import CaseResult, EvaluationReport


def evaluate(
    workflow: Workflow,
    cases: Annotated[Path, typer.Option(metavar="FILE", help="Labelled cases, in a file as for --inputs.")],
    against: Annotated[str | None, typer.Option(metavar="WORKFLOW", help="Compare with this workflow.")] = None,
    repeat: Annotated[int, typer.Option(min=1, metavar="N", help="Run each case this many times.")] = 1,
    encoding: Encoding = "utf-8",
    sheet: Sheet = None,
    expect: Annotated[
        list[str] | None, typer.Option(metavar="FIELD=COLUMN", help="The column that labels a field. Repeatable.")
    ] = None,
    scorer: Annotated[str | None, typer.Option(metavar="MODULE:NAME", help="Score with your own function.")] = None,
    judge: Annotated[str | None, typer.Option(metavar="ROLE", help="Score with this role or workflow.")] = None,
    min_score: Annotated[
        float | None, typer.Option(min=0, max=1, metavar="SHARE", help="Exit with 1 below this score.")
    ] = None,
    save: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the report, as a baseline.")] = None,
    baseline: Annotated[Path | None, typer.Option(metavar="FILE", help="Compare with a saved report.")] = None,
    max_drop: Annotated[
        float, typer.Option(min=0, max=1, metavar="SHARE", help="Exit with 1 when further below the baseline.")
    ] = 0,
    worst: Annotated[int, typer.Option(min=0, metavar="N", help="How many cases to list.")] = 10,
    metadata: Annotated[str | None, typer.Option(metavar="JSON", help="What handlers see as ctx.metadata.")] = None,
    tenant: Tenant = None,
    max_in_flight: Annotated[int | None, typer.Option(min=1, metavar="N", help="The most unfinished runs.")] = None,
    timeout: Timeout = None,
    mesh: MeshFile = DEFAULT_MESH,
    json: Json = False,
) -> None:
    """Score a workflow on cases, or compare two workflows."""
    from rolemesh.cli.batch.exports import run_and_export
    from rolemesh.cli.connection import MeshConnection, require
    from rolemesh.cli.evaluation_text import sections
    from rolemesh.client.submission import check_options
    from rolemesh.evaluation import Evaluation, EvaluationReport

    # Everything is checked before the first run, because runs may cost money.
    connection = MeshConnection(mesh)
    require("workflow", workflow, connection.mesh.workflows)
    with redirect_stdout(sys.stderr):
        evaluation = Evaluation(
            workflow,
            cases,
            against=against,
            expect=expect or [],
            scorer=scorer,
            judge=judge,
            repeat=repeat,
            encoding=encoding,
            sheet=sheet,
            mesh_file=mesh,
        )
    before = EvaluationReport.read(baseline) if baseline else None
    if before and {case.key for case in before.cases}.isdisjoint(case.key for case in evaluation.cases[workflow]):
        raise InvalidInput(f"{baseline} has none of the inputs in {cases}, so there is nothing to compare")
    if max_drop and not baseline:
        raise InvalidInput("--max-drop needs --baseline")
    if save and (save.is_dir() or not os.access(save if save.exists() else save.parent, os.W_OK)):
        raise InvalidInput(f"--save: cannot write {save}")
    if save and save.resolve() == cases.resolve():
        raise InvalidInput(f"--save would overwrite the cases in {cases}")
    parsed_metadata = None if metadata is None else json_option("--metadata", metadata)
    check_options(parsed_metadata, (), None, tenant)

    runner = partial(run_and_export, connection, max_in_flight, timeout, parsed_metadata, tenant)
    with redirect_stdout(sys.stderr):
        report = evaluation.run_with(runner)
    report.comparison = report.compared_with(before) if before else None

    if save:
        write_file(save, as_json(report, indent=1))
    shortfalls = list(_shortfalls(report, min_score, max_drop))
    print_data(
        as_json(report.model_dump() | {"passed": not shortfalls}) if json else "\n\n".join(sections(report, worst))
    )
    if not (scorer or judge) and (near := _near_misses(report)):
        print_note(
            f"note: {count(len(near), 'case')}, from line {near[0].line} on, went wrong by case, spacing or "
            "punctuation alone. Mend the labels, or allow for it with --scorer"
        )
    for shortfall in shortfalls:
        print_note(shortfall)
    raise typer.Exit(FAILED if shortfalls else 0)


def _shortfalls(report: EvaluationReport, min_score: float | None, max_drop: float) -> Iterator[str]:
    """Yield each reason why the evaluation fails."""
    from rolemesh.evaluation.report import ROUNDING

    for each in filter(None, (report, report.against)):
        if each.failed == each.total:
            yield "No case gave an output that could be scored" + (f" in {each.workflow}." if report.against else ".")
        if error := next((case.error for case in each.cases if case.unjudged), None):
            outputs = count(each.unjudged, "output")
            yield f"The judge failed on {outputs} of {each.workflow}, first with: {shorten(error.message, 200)}"
    if min_score is not None and report.score < min_score - ROUNDING:
        yield f"The score of {report.score:.2%} is below --min-score {min_score:g}."
    if (against := report.comparison) and against.before - against.after > max_drop + ROUNDING:
        yield f"The score fell from {against.before:.2%} to {against.after:.2%}, by more than --max-drop {max_drop:g}."


def _near_misses(report: EvaluationReport) -> list[CaseResult]:
    """Return the cases with a label that differs from the output only by case, spacing or punctuation."""
    from rolemesh.evaluation.scoring import nearly_matches

    def is_near(case: CaseResult) -> bool:
        wrong = (name for name in case.expected if not case.scores[name])
        return any(nearly_matches(case.expected[name], case.actual[name]) for name in wrong)

    return [case for case in report.cases if not case.error and is_near(case)]
