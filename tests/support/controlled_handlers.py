"""These handlers do what their input says. A test observes and controls them through a JobControl.

The input is a job. It has a `name`, and may have: `hold` (wait until released), `deaf` (ignore cancellation), `block`
(block the event loop), `die` (kill the process), `fail` (`permanent` or `retryable`, until `mend` is called), `after`
(the seconds before a retry) and `usage`.
"""

import asyncio
import json
import os
import signal
import time
from pathlib import Path

from rolemesh import PermanentError, Result, RetryableError


class JobControl:
    """A JobControl connects a test with handlers in other processes, through files in the project's folder."""

    def __init__(self, folder):
        self._folder = Path(folder)
        self._marks = self._folder / "marks.jsonl"

    def release(self, *names):
        for name in names:
            (self._folder / f"released-{name}").touch()

    def mend(self, name):
        (self._folder / f"mended-{name}").touch()

    def holds(self, job):
        return job.get("hold") and not (self._folder / f"released-{job['name']}").exists()

    def fails(self, job):
        return job.get("fail") and not (self._folder / f"mended-{job['name']}").exists()

    def mark(self, what, job, ctx):
        mark = {"what": what, "pid": os.getpid(), "at": time.time(), "attempt": ctx.attempt, "key": ctx.idempotency_key}
        with self._marks.open("a") as file:
            file.write(json.dumps(job | mark) + "\n")

    def marks(self, what, *names):
        lines = self._marks.read_text().split("\n")[:-1] if self._marks.exists() else []
        return [mark for mark in map(json.loads, lines) if mark["what"] == what and mark["name"] in names]

    def starts(self, *names):
        return self.marks("start", *names)

    def stops(self, *names):
        return self.marks("stop", *names)


SOURCE = Path(__file__).read_text("utf-8")
_control = JobControl(Path(__file__).parent)


def _begin(job, ctx):
    _control.mark("start", job, ctx)
    if job.get("die"):
        os.kill(os.getpid(), signal.SIGKILL)


def _end(job, ctx):
    if _control.fails(job):
        if job["fail"] == "permanent":
            raise PermanentError("bad row")
        raise RetryableError("down", after=job.get("after"))
    return Result({"name": job["name"], "attempt": ctx.attempt, "pid": os.getpid()}, usage=job.get("usage"))


def threaded(job, ctx):
    _begin(job, ctx)
    while _control.holds(job):
        if ctx.cancelled and not job.get("deaf"):
            _control.mark("stop", job, ctx)
            raise RetryableError("told to stop")
        time.sleep(0.01)
    return _end(job, ctx)


async def awaited(job, ctx):
    _begin(job, ctx)
    try:
        while _control.holds(job):
            if job.get("block"):
                time.sleep(0.01)  # noqa: ASYNC251
            else:
                await asyncio.sleep(0.01)
    except asyncio.CancelledError:
        _control.mark("stop", job, ctx)
        raise
    return _end(job, ctx)


def history(run, kind):
    """Return the run's history events of one type, so far."""
    return [event for event in run.events(follow=False) if event.type == kind]


def letters_of(client, run):
    return [letter for letter in client.dead_letters() if (letter.run_id or "").partition("~")[0] == run.id]
