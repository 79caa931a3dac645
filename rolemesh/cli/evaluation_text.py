"""This module lays out an evaluation's report as text."""

from collections.abc import Iterator

from rolemesh.cli.output import as_json, format_usage, shorten, table
from rolemesh.evaluation.report import CaseResult, Comparison, Difference, EvaluationReport
from rolemesh_protocol.wording import count


def sections(report: EvaluationReport, most: int) -> Iterator[str]:
    """Yield the report's paragraphs and tables. A list of cases has at most `most` of each kind."""
    reports = [report, report.against] if report.against else [report]
    for each in reports:
        yield from _workflow_sections(each, most)
    if report.comparison:
        yield from _baseline_sections(report.comparison, most)
    yield table(("WORKFLOW", "SCORE", "FAILED", "P50", "P95", "TOKENS/RUN", "USED"), map(_totals, reports))
    if judge := report.judge:
        used = format_usage(judge.usage) or "no tokens"
        yield f"The judge {judge.workflow} used {used} in {count(judge.runs, 'run')}, which is counted apart."
    if report.against and report.difference:
        yield from _difference_sections(report.difference, report.workflow, report.against.workflow, most)


def _millis(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds * 1000:,.0f} ms"


def _totals(report: EvaluationReport) -> tuple[str, ...]:
    runs = sum(case.run is not None for case in report.cases)
    times = (_millis(report.p50_seconds), _millis(report.p95_seconds))
    tokens = f"{report.usage.tokens / max(1, runs):,.0f}"
    return (report.workflow, f"{report.score:.2%}", f"{report.failed:,}", *times, tokens, format_usage(report.usage))


def _difference_sections(difference: Difference, workflow: str, against: str, most: int) -> Iterator[str]:
    rows = [
        (winner, case.line, f"{case.score:.0%}", case.run or "-", f"{case.against_score:.0%}", case.against_run or "-")
        for winner, cases in ((workflow, difference.better), (against, difference.worse))
        for case in cases[:most]
    ]
    if rows:
        yield table(("BETTER", "LINE", workflow, "RUN", against, "RUN"), rows)
    verdict = f"{difference.winner} is better." if difference.winner else "These cases do not show which is better."
    yield (
        f"{workflow} minus {against}: {difference.score * 100:+.1f} points "
        f"(95% confidence interval {difference.low * 100:+.1f} to {difference.high * 100:+.1f}).\n"
        f"{workflow} did better on {len(difference.better):,} and worse on {len(difference.worse):,} "
        f"of {count(difference.inputs, 'input')}. {verdict}"
    )


def _why_wrong(case: CaseResult) -> str:
    if case.error:
        return shorten(f"{case.error.code}: {case.error.message}", 160)
    if case.judge_run:
        return shorten(f"the judge gave {as_json(case.judgement)}", 160)
    wrong = [name for name, score in case.scores.items() if score < 1]
    if isinstance(case.actual, dict) and {*wrong} <= case.expected.keys() & case.actual.keys():
        said = (f"{name}: expected {as_json(case.expected[name])}, got {as_json(case.actual[name])}" for name in wrong)
        return shorten("; ".join(said), 160)
    return shorten(f"got {as_json(case.actual)}", 160)


def _workflow_sections(report: EvaluationReport, most: int) -> Iterator[str]:
    headline = f"{report.workflow}: {report.score:.2%} on {count(report.total // report.repeat, 'case')}"
    if report.repeat > 1:
        headline += f" in {report.total:,} runs"
    if report.failed:
        headline += f", of which {report.failed:,} failed and count as wrong"
    if report.unjudged:
        highest = report.score + report.unjudged / report.total
        headline += f". The judge failed on {report.unjudged:,}, so the score may be up to {highest:.2%}"
    yield headline
    if report.fields:
        scores = ((name, f"{each.score:.2%}", f"{each.cases:,}") for name, each in report.fields.items())
        yield table(("FIELD", "SCORE", "CASES"), scores)
    if report.roles:
        roles = (
            (
                *(name, f"{role.tasks:,}", f"{role.succeeded / role.tasks:.1%}", role.retries, role.revisions),
                *(_millis(role.p50_seconds), _millis(role.p95_seconds), format_usage(role.usage)),
            )
            for name, role in report.roles.items()
        )
        yield table(("ROLE", "TASKS", "SUCCESS", "RETRIES", "REVISIONS", "P50", "P95", "USED"), roles)
    wrong = sorted((case for case in report.cases if case.score < 1), key=lambda case: (case.score, not case.error))
    if shown := wrong[:most]:
        rows = ((case.line, case.run or "-", f"{case.score:.0%}", _why_wrong(case)) for case in shown)
        yield f"The worst {len(shown):,} of {len(wrong):,}:\n" + table(("LINE", "RUN", "SCORE", "WHY"), rows)


def _baseline_sections(against: Comparison, most: int) -> Iterator[str]:
    others = f" {against.added:,} are new, and {against.removed:,} gone." if against.added + against.removed else ""
    yield (
        f"Baseline: {against.before:.2%} became {against.after:.2%} on {count(against.shared, 'shared case')}: "
        f"{len(against.better):,} better, {len(against.worse):,} worse.{others}"
    )
    changes = [
        (word, each.line, each.run or "-", f"{each.before:.0%}", f"{each.after:.0%}")
        for word, changed in (("worse", against.worse), ("better", against.better))
        for each in changed[:most]
    ]
    if changes:
        yield table(("CHANGE", "LINE", "RUN", "BEFORE", "AFTER"), changes)
