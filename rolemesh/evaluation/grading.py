"""This module reads the cases' runs back and scores them. A case without an output counts as wrong."""

import asyncio
from collections.abc import Sequence
from statistics import fmean

from rolemesh.client.asynchronous import AsyncClient
from rolemesh.evaluation.cases import Case
from rolemesh.evaluation.report import CaseResult, EvaluationReport
from rolemesh.evaluation.role_stats import RoleStatsCollector
from rolemesh.evaluation.scoring import LabelScorer, ScorerFailed, UserScorer, field_of
from rolemesh.rows.cells.reader import AmbiguousCell
from rolemesh_protocol.errors import Code, NotFound
from rolemesh_protocol.messages.result import Failure

_CONCURRENT_CASES = 16


async def grade(
    client: AsyncClient, workflow: str, cases: Sequence[Case], run_ids: Sequence[str], scorer: UserScorer | None
) -> EvaluationReport:
    roles = RoleStatsCollector()
    slots = asyncio.Semaphore(_CONCURRENT_CASES)
    score = scorer or LabelScorer(cases).score

    async def read_outcome(case: Case, run_id: str) -> tuple[str | None, object, Failure | None]:
        if case.row.error:
            return None, None, Failure.of(case.row.error)
        try:
            export = await (await client.get(run_id)).export()
        except NotFound:
            return None, None, Failure(code="unfinished", message="it was not submitted in time, or has expired")
        for run in export.runs.values():
            roles.add(run)
        head = export.root.head
        unfinished = Failure(code="unfinished", message=f"the run was still {head.status}")
        return run_id, export.root.value(head.output), head.error if head.status.ended else unfinished

    async def grade_case(case: Case, run_id: str) -> CaseResult:
        async with slots:
            run, output, error = await read_outcome(case, run_id)
            scores = {} if scorer else dict.fromkeys(case.expected, 0.0)
            try:
                if not error:
                    scores = await score(case, output)
            except ScorerFailed as failure:
                error = Failure(code="scorer_failed", message=str(failure))
            except AmbiguousCell as ambiguous:
                error = Failure(code=Code.INVALID_INPUT, message=f"line {case.row.line}: {ambiguous}")
        return CaseResult(
            key=case.key,
            line=case.row.line,
            run=run,
            input=case.row.value,
            expected=case.expected,
            actual=output if scorer or error else {field: field_of(output, field) for field in case.expected},
            error=error,
            scores=scores,
            score=fmean(scores.values() or [0]),
        )

    return EvaluationReport.of(workflow, await asyncio.gather(*map(grade_case, cases, run_ids)), roles.stats())
