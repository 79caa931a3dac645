"""An Evaluation checks its cases and options, runs one or two workflows on the cases, and builds the report."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rolemesh.client.blocking import Client
from rolemesh.evaluation.cases import read_cases
from rolemesh.evaluation.difference import difference_between
from rolemesh.evaluation.grading import grade
from rolemesh.evaluation.judging import Judge, judge_workflow
from rolemesh.evaluation.outcomes import ClientRunner, Runner, run_rows
from rolemesh.evaluation.report import EvaluationReport
from rolemesh.evaluation.scoring import UserScorer
from rolemesh_broker.process.mesh_file import for_client, read_mesh
from rolemesh_protocol.errors import InvalidInput, NotFound
from rolemesh_protocol.wording import suggest_or_list


class Evaluation:
    """Scores a workflow on a file of cases, and optionally compares it with another. See docs/eval.md."""

    def __init__(
        self,
        workflow: str,
        cases: str | Path,
        *,
        against: str | None = None,
        expect: Sequence[str] = (),
        scorer: str | Callable[..., Any] | None = None,
        judge: str | None = None,
        repeat: int = 1,
        encoding: str = "utf-8",
        sheet: str | None = None,
        mesh_file: str | Path = "mesh.yaml",
    ) -> None:
        """The arguments are the options of `rolemesh eval`. All are checked here, because runs may cost money."""
        mesh = read_mesh(Path(mesh_file), for_client).mesh
        workflows = [workflow] if against is None else [workflow, against]
        for name in workflows:
            if name not in mesh.workflows:
                advice = suggest_or_list(name, mesh.workflows)
                raise NotFound(f"the mesh has no workflow {name!r}. {advice}")
        if against == workflow:
            raise InvalidInput(f"compare {workflow} with another workflow. To compare versions of it, save a baseline")
        if scorer and judge:
            raise InvalidInput("give either a scorer or a judge, not both")
        if repeat < 1:
            raise InvalidInput("`repeat` must be at least 1")
        self._repeat = repeat
        self._judge = judge_workflow(mesh, judge) if judge else None
        self._scorer = UserScorer(scorer, Path(mesh_file).absolute().parent.resolve()) if scorer else None
        options = [expect] if isinstance(expect, str) else expect
        read = read_cases(
            Path(cases), mesh, workflows, options, need_labels=not (scorer or judge), encoding=encoding, sheet=sheet
        )
        suffixes = ["", *(f":{number}" for number in range(2, repeat + 1))]
        self.cases = {
            name: [replace(case, key=case.key + suffix) for suffix in suffixes for case in once]
            for name, once in read.items()
        }
        """For each workflow, a case for each run that it will get."""

    def run(
        self,
        client: Client,
        *,
        max_in_flight: int = 8,
        timeout: float | None = None,
        metadata: Mapping[str, Any] | None = None,
        tenant: str | None = None,
    ) -> EvaluationReport:
        """Run the cases on the client's mesh. `timeout` is the seconds for all runs of one workflow, or the judge's."""
        return self.run_with(ClientRunner(client, max_in_flight, timeout, metadata, tenant))

    def run_with(self, runner: Runner) -> EvaluationReport:
        """The workflows run one after the other, so that neither slows the other down."""
        outcomes = {}
        roles = {}
        for name, cases in self.cases.items():
            outcomes[name], roles[name] = run_rows(runner, name, [case.row for case in cases])
        answers = (
            (case, outcome.output)
            for name, cases in self.cases.items()
            for case, outcome in zip(cases, outcomes[name], strict=True)
            if not outcome.error
        )
        judge = Judge(runner, self._judge, answers) if self._judge else None

        async def report_on(name: str) -> EvaluationReport:
            results = await grade(self.cases[name], outcomes[name], judge or self._scorer)
            return EvaluationReport.of(name, results, roles[name], self._repeat)

        with asyncio.Runner() as loop:  # An async scorer may keep a connection that is tied to one event loop.
            report, *others = [loop.run(report_on(name)) for name in self.cases]
        report.judge = judge.stats if judge else None
        if others:
            report.against = others[0]
            report.difference = difference_between(report, others[0])
        return report
