"""Measure speed and size, and print Markdown for docs/performance.md. The status is 1 if a target is missed.

diamond and hop need PostgreSQL and the `benchmarks` dependency group: `.ci/install postgres` installs both.
Stores are in the temporary folder. If that is in memory, point TMPDIR at a disk.
"""

import argparse
import sys

from benchmarks.report import hardware
from benchmarks.speed import comparison, growth, priority, startup, sustained
from benchmarks.speed.section import Effort

WORKLOADS = {
    "diamond": comparison.diamond,
    "hop": comparison.hop,
    "tasks": sustained.tasks,
    "models": sustained.models,
    "fanout": growth.fanout,
    "backlog": growth.backlog,
    "chain": growth.chain,
    "priority": priority.priority,
    "startup": startup.startup,
}


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)} (default: all)")
    parser.add_argument("--rounds", type=int, default=3, help="of each measurement (default: 3)")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size (default: 1)")
    given = parser.parse_args(words)
    if unknown := [name for name in given.names if name not in WORKLOADS]:
        parser.error(f"{unknown[0]} is not one of {', '.join(WORKLOADS)}")
    if given.rounds < 1 or given.scale <= 0:
        parser.error("--rounds and --scale must be above 0")
    effort, met = Effort(given.rounds, given.scale), True
    print(f"Measured on {hardware()}. A figure with a range is a median. Rounds: {given.rounds}.\n")
    for name in given.names or WORKLOADS:
        section = WORKLOADS[name](effort)
        print(section.markdown(f"python -m benchmarks.speed {name}{effort.flags}"), flush=True)
        met &= all(target.met for target in section.targets)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
