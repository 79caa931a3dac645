"""Measures what ten times the work costs. Each measurement gets a new mesh, since processes do not release memory."""

from functools import partial
from statistics import median

from benchmarks.clusters import MeteredCluster, cluster_of, outputs_of
from benchmarks.report import spread
from benchmarks.speed.cost import MB, measure, peaks, resident, start, stored
from benchmarks.speed.section import Section, Target, check
from benchmarks.speed.workflows import FANOUT, chain_of, mesh_of

_METHOD = (
    " The sizes take turns, each on a new mesh. Memory is the peak of the orchestrator's and the worker's resident "
    "size and of the store's data, together. Added memory is what that exceeds the idle mesh by."
)


def _items(count):
    return [{"number": number} for number in range(count)]


def _once(workflow, inputs):
    with cluster_of(mesh_of("a", measured=workflow, warm=FANOUT), MeteredCluster) as cluster:
        parts = start(cluster)
        outputs_of(cluster, "warm", [_items(1)])

        def memory():
            return (resident(parts["orchestrator"] + parts["workers"]) + stored(cluster.redis)) / MB

        idle = memory()
        with peaks(memory=memory) as highest:
            outputs, cost = measure(partial(outputs_of, cluster, "measured", inputs), parts)
    check(outputs, inputs, "Rolemesh")
    peak = highest["memory"]
    return {"Seconds": cost.seconds, "CPU seconds": sum(cost.cpu.values()), "MB": peak, "Added MB": peak - idle}


def _tenfold(effort, title, method, unit, smaller, case):
    """`case(size)` gives a workflow and the inputs of its runs."""
    small = effort.size(smaller)
    seen = {small: [], 10 * small: []}
    for size in [*seen] * effort.rounds:
        seen[size].append(_once(*case(size)))
    digits = {"Seconds": 2, "CPU seconds": 2, "MB": 0, "Added MB": 1}
    figures = {size: {name: [once[name] for once in seen[size]] for name in digits} for size in seen}
    rows = [(f"{size:,}", *(spread(figures[size][name], digits[name]) for name in digits)) for size in seen]
    targets = [
        Target(label, median(figures[10 * small][name]) / max(median(figures[small][name]), 1e-3), 12, "{:.1f}")
        for label, name in (("Times the time", "Seconds"), ("Times the added memory", "Added MB"))
    ]
    return Section(title, method + _METHOD, [[(unit, *digits), *rows]], targets)


def fanout(effort):
    method = "One `for_each` of no-op tasks."
    return _tenfold(effort, "Fan-out", method, "Items", 1000, lambda size: (FANOUT, [_items(size)]))


def backlog(effort):
    method = "Runs of one no-op step, submitted together."
    return _tenfold(effort, "Backlog", method, "Runs", 1000, lambda size: (chain_of(1, "a"), _items(size)))


def chain(effort):
    method = "One run of no-op steps, each waiting for the one before."
    return _tenfold(effort, "Chain length", method, "Steps", 100, lambda size: (chain_of(size, "a"), _items(1)))
