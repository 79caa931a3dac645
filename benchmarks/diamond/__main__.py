"""Steps a second through a no-op diamond (a, then b, c and d, then e) with a 1 KB payload.

The systems take turns, after a round each to warm up. Time runs from the first submission to the last output.
CPU is summed over every process, the store and the client included.
"""

import os
import sys
from contextlib import ExitStack
from functools import partial
from statistics import median

from benchmarks.diamond.peers import PEERS, CeleryCanvas, Rolemesh
from benchmarks.report import conclude, options, spread
from benchmarks.rig import measure

STEPS = 5
TARGET = 2


def one_round(peer, runs):
    payloads = [{"number": number, "text": os.urandom(500).hex()} for number in range(runs)]
    outputs, cost = measure(partial(peer.run, payloads), peer.pids)
    if outputs != payloads:
        sys.exit(f"{peer.name} gave wrong outputs")
    return cost


def main(runs, rounds, fsync):
    with ExitStack() as stack:
        peers = [kind(stack, {"appendfsync": fsync}) for kind in PEERS]
        for peer in peers:
            one_round(peer, min(runs, 100))
        costs = {peer.name: [] for peer in peers}
        for _ in range(rounds):
            for peer in peers:
                costs[peer.name].append(one_round(peer, runs))
    steps = runs * STEPS
    speeds = {name: [steps / cost.seconds for cost in seen] for name, seen in costs.items()}
    rows = [
        (name, spread(speeds[name]), spread([1000 * cost.cpu_seconds / steps for cost in seen], 2))
        for name, seen in costs.items()
    ]
    ratio = median(speeds[Rolemesh.name]) / median(speeds[CeleryCanvas.name])
    return conclude(
        f"{runs:,} diamonds, appendfsync {fsync}: median and range of {rounds} rounds",
        [("System", "Steps/s", "CPU ms/step"), *rows],
        {f"at least {TARGET} times as fast as Celery canvas: {ratio:.2f}": ratio >= TARGET},
    )


if __name__ == "__main__":
    given = options(
        __doc__,
        runs=(500, "diamonds in a round"),
        rounds=(3, "rounds for each system"),
        fsync=("everysec", "every store's appendfsync; the embedded store uses always, which costs Celery more"),
    )
    sys.exit(main(**vars(given)))
