"""The cost of a for_each over ten times as many items. The sizes take turns, after one run to warm up."""

import sys
from functools import partial
from statistics import median

from benchmarks.report import conclude, options, spread
from benchmarks.rig import cluster_of, measure, outputs_of, pids_of

TARGET = 12
MESH = {
    "roles": {"echo": {"handler": "handlers:echo", "concurrency": 500}},
    "workflows": {
        "each": {"steps": {"each": {"role": "echo", "for_each": "{{ input }}"}}, "output": "{{ steps.each.output }}"}
    },
}


def one_run(cluster, size):
    items = [{"number": number} for number in range(size)]
    outputs, cost = measure(partial(outputs_of, cluster, "each", [items]), pids_of(cluster))
    if outputs != [items]:
        sys.exit(f"the output for {size} items is wrong")
    return cost


def main(items, rounds):
    seconds, cpu = {items // 10: [], items: []}, {items // 10: [], items: []}
    with cluster_of(MESH) as cluster:
        cluster.up()
        one_run(cluster, items // 10)
        for size in [*seconds] * rounds:
            cost = one_run(cluster, size)
            seconds[size].append(cost.seconds)
            cpu[size].append(cost.cpu_seconds)
    ratios = {name: median(seen[items]) / median(seen[items // 10]) for name, seen in (("time", seconds), ("CPU", cpu))}
    rows = [(f"{size:,}", spread(seconds[size], 2), spread(cpu[size], 2)) for size in seconds]
    return conclude(
        f"One for_each of no-op tasks: median and range of {rounds} rounds",
        [("Items", "Seconds", "CPU seconds, all processes"), *rows],
        {f"at most {TARGET} times the {name}: {ratio:.1f}": ratio <= TARGET for name, ratio in ratios.items()},
    )


if __name__ == "__main__":
    sys.exit(main(**vars(options(__doc__, items=(10_000, "the larger size"), rounds=(5, "runs of each size")))))
