"""The promises. Each check reads the evidence and yields a line for every breach."""

from collections import Counter, defaultdict

_ENDINGS = ("run_succeeded", "run_failed", "run_cancelled")
_ONCE = ("run_submitted", "attempt_succeeded", "step_succeeded", "child_started", "undone", "dead_letter", *_ENDINGS)


def _ended(evidence):
    return [(evidence.jobs[run.id], run) for run in evidence.runs.values() if run and run.status.ended]


def lost(evidence):
    for run_id in evidence.jobs:
        if run_id not in evidence.runs:
            yield f"{run_id} was never accepted"
        elif evidence.runs[run_id] is None:
            yield f"{run_id} was acknowledged, and is gone"
    for run_id in sorted(evidence.histories.keys() | evidence.runs.keys()):
        history = evidence.histories.get(run_id, [])
        if not any(event["type"] in _ENDINGS for event in history):
            yield f"{run_id} never ended. Its history ends: {history[-1:]}"


def wrong(evidence):
    undone = {entry["run"] for entry in evidence.diary if entry["undo"]}
    for job, run in _ended(evidence):
        numbers = run.output and [item and item["n"] for item in run.output]
        if (run.status, numbers) != (job.status, job.numbers):
            yield f"{run.id} {run.status} with {numbers} ({run.error}); planned: {job.status} with {job.numbers}"
        if (run.id in undone) != job.undone:
            yield f"{run.id} was {'not ' if job.undone else ''}undone"


def committed_twice(evidence):
    for run_id, history in evidence.histories.items():
        counts = Counter((event["type"], event.get("path")) for event in history if event["type"] in _ONCE)
        yield from (f"{run_id} has {event} {count} times" for event, count in counts.items() if count > 1)
    nonces = defaultdict(set)
    for entry in evidence.diary:
        for task, nonce in entry["saw"].items():
            nonces[task].add(nonce)
    for _, run in _ended(evidence):
        for item in run.output or ():
            if item and "nonce" in item:
                nonces[item["task"]].add(item["nonce"])
    yield from (f"{len(seen)} results of task {task} were used" for task, seen in nonces.items() if len(seen) > 1)


def left_behind(evidence):
    yield from evidence.leftovers
    planned = Counter((run.id, step, "handler_error") for job, run in _ended(evidence) for step in job.letters)
    found = Counter(evidence.letters)
    yield from (f"unplanned dead letter {letter}" for letter in found - planned)
    yield from (f"missing dead letter {letter}" for letter in planned - found)


def crashed(evidence):
    yield from evidence.crashes


CHECKS = {
    "no acknowledged run is lost": lost,
    "no outcome is wrong": wrong,
    "no result is committed twice": committed_twice,
    "nothing is left behind": left_behind,
    "no process ends by itself": crashed,
}


def check(evidence):
    """The breaches of each promise."""
    return {promise: list(breaches(evidence)) for promise, breaches in CHECKS.items()}
