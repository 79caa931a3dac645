"""Multi-step runs through faults, with a lease of two seconds, and a check of what became of them.

The seed fixes the runs and the order of the faults. The timing is the machine's.
The faults of RabbitMQ and Sentinel run on those servers, which .ci/install provides.
After a failure the logs and the store are kept.
"""

import shutil
import sys
import tempfile
import time
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

from benchmarks.chaos.checker import check
from benchmarks.chaos.faults import FAULTS, RABBITMQ_FAULTS, SENTINEL_FAULTS
from benchmarks.chaos.trial import run_trial
from benchmarks.report import conclude, options
from tests.support.servers import RabbitMQ, Replicated

SHOWN = 8
CHOICES = [*FAULTS, *RABBITMQ_FAULTS, *SENTINEL_FAULTS]


def main(seed, runs, faults, kinds):
    kinds = kinds.split(",")
    if unknown := set(kinds) - set(CHOICES):
        sys.exit(f"there is no fault {min(unknown)!r}. Choose from: {', '.join(CHOICES)}")
    rabbitmq, sentinel = RABBITMQ_FAULTS.keys() & kinds, SENTINEL_FAULTS.keys() & kinds
    if (rabbitmq and "delete-queue" in kinds) or (sentinel and "kill-store" in kinds):
        sys.exit("delete-queue needs Redis as the broker, and kill-store a store without Sentinel")
    folder, began = Path(tempfile.mkdtemp(prefix="rolemesh-chaos-")), time.monotonic()
    store = Replicated(folder / "store") if sentinel else None
    with RabbitMQ(folder / "broker") if rabbitmq else nullcontext() as broker:
        evidence, landed = run_trial(
            folder, seed=seed, runs=runs, faults=faults, kinds=kinds, store=store, broker=broker
        )
    breaches = check(evidence)
    events = Counter(event["type"] for history in evidence.histories.values() for event in history)
    statuses = Counter(run.status for run in evidence.runs.values() if run)
    status = conclude(
        f"Chaos with seed {seed}: {runs:,} runs in {time.monotonic() - began:.0f} s",
        [
            ("What", "Count"),
            *((f"fault: {name}", count) for name, count in sorted(landed.items())),
            *((f"runs {name}", count) for name, count in statuses.most_common()),
            *((f"attempts {name}", events[f"attempt_{name}"]) for name in ("succeeded", "failed", "lost")),
        ],
        {f"{faults} faults land under load": landed.total() == faults}
        | {promise: not found for promise, found in breaches.items()},
    )
    for promise, found in breaches.items():
        if found:
            print(f"\n{len(found)} breaches of '{promise}':", *found[:SHOWN], sep="\n  ")
    if status:
        print(f"\nThe logs and the store are in {folder}")
    else:
        shutil.rmtree(folder)
    return status


if __name__ == "__main__":
    given = options(
        __doc__,
        seed=(1, "the seed"),
        runs=(5000, "runs in all"),
        faults=(100, "faults in all"),
        kinds=(",".join(FAULTS), "the faults to choose from"),
    )
    sys.exit(main(**vars(given)))
