"""This module prints the outcomes of a batch of runs, with a progress bar and a summary."""

import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Self

from rolemesh.cli.output import FAILED, as_json, format_failure, print_data, print_note, run_json_fields, shorten
from rolemesh.client.views import RunInfo
from rolemesh_protocol.duration import format_duration
from rolemesh_protocol.errors import RolemeshError
from rolemesh_protocol.messages.result import NO_USAGE, Failure
from rolemesh_protocol.runs.records import RunStatus
from rolemesh_protocol.wording import count

_QUIET_PROGRESS_SECONDS = 10


class BatchProgress:
    """Prints runs in the order of their inputs, whichever of them ends first."""

    def __init__(self, lines: Sequence[int | None], workflow: str | None, *, many: bool, as_json: bool) -> None:
        """`lines` holds, for each run, the line of the file that its input came from."""
        self._lines = lines
        self._workflow = workflow
        self._many = many
        self._as_json = as_json
        self._held: dict[int, RunInfo | RolemeshError] = {}
        self._printed = 0
        self._statuses: Counter[str] = Counter()
        self._codes: Counter[str] = Counter()
        self._usage = NO_USAGE
        self._began = self._reported = time.monotonic()
        self._display = ExitStack()
        self._bar: Any = None

    def __enter__(self) -> Self:
        if self._many and sys.stderr.isatty():
            from rich.console import Console
            from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

            columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), "{task.description}")
            console = Console(stderr=True, soft_wrap=True)
            bar = Progress(*columns, console=console, transient=True, redirect_stdout=sys.stdout.isatty())
            self._bar = self._display.enter_context(bar)
            self._bar.add_task("", total=len(self._lines))
        return self

    def __exit__(self, *_: object) -> None:
        self._display.close()

    def add(self, index: int, run: RunInfo | RolemeshError) -> None:
        """Record the outcome at this position. An error stands for a row that never became a run."""
        self._held[index] = run
        if isinstance(run, RolemeshError):
            self._statuses[RunStatus.FAILED] += 1
            self._codes[str(run.code)] += 1
        else:
            self._statuses[run.status] += 1
            self._usage += run.usage
            if run.error:
                self._codes[run.error.code] += 1
        while self._printed in self._held:
            self._print(self._printed)
            self._printed += 1
        self._show_progress()

    def flush(self) -> None:
        """Print the outcomes that are held back, because the runs before them will not be waited for."""
        for index in sorted(self._held):
            self._print(index)

    def _show_progress(self) -> None:
        done = self._statuses.total()
        failed = self._codes.total()
        if self._bar:
            self._bar.update(0, completed=done, description=f"{failed:,} failed" if failed else "")
        elif self._many and time.monotonic() - self._reported > _QUIET_PROGRESS_SECONDS:
            self._reported = time.monotonic()
            print_note(f"{done:,} of {len(self._lines):,} done, {failed:,} failed")

    def _print(self, index: int) -> None:
        run = self._held.pop(index)
        if isinstance(run, RolemeshError):
            error = Failure.of(run)
            line = {"id": None, "workflow": self._workflow, "status": RunStatus.FAILED, "output": None, "error": error}
            print_data(as_json(line | {"usage": NO_USAGE}) if self._as_json else f"-  failed  {format_failure(error)}")
        elif self._as_json:
            print_data(as_json(run_json_fields(run)))
        elif self._many:
            where = f"line {self._lines[index]}: " if self._lines[index] else ""
            detail = where + shorten(format_failure(run.error), 300) if run.error else as_json(run.output)
            print_data(f"{run.id}  {run.status}  {detail if run.status.ended else ''}".rstrip())
        elif run.status is RunStatus.SUCCEEDED:
            print_data(as_json(run.output, indent=2))
        elif run.error:
            print_note(f"Run {run.id} {run.status}: {format_failure(run.error)}\nSee `rolemesh runs show {run.id}`.")
        if isinstance(run, RunInfo) and not self._as_json:
            for warning in run.warnings:
                print_note(f"warning: run {run.id}: {warning}")

    def summarise(self) -> int:
        """Print the totals, and return the exit status."""
        if self._many and self._statuses:
            counted = ((status, self._statuses[status]) for status in RunStatus)
            statuses = ", ".join(f"{number:,} {status}" for status, number in counted if number)
            codes = ", ".join(f"{number:,} {code}" for code, number in self._codes.most_common())
            cost = f", ${self._usage.usd:,.4f}" if self._usage.usd is not None else ""
            used = f" {self._usage.tokens:,} tokens{cost}." if self._usage != NO_USAGE else ""
            elapsed = format_duration(time.monotonic() - self._began)
            causes = f" ({codes})" if codes else ""
            print_note(f"{count(self._statuses.total(), 'run')} in {elapsed}: {statuses}{causes}.{used}")
        return 0 if self._statuses[RunStatus.SUCCEEDED] == len(self._lines) else FAILED
