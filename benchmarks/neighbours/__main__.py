"""Measures how long a one-step probe run waits beside the largest run that each bound in docs/guarantees.md allows.

Probes run one after another, from a process of their own, for as long as each neighbour keeps the leader busy.
On a loaded machine, judge by the two CPU columns. They are the most that was used during any one probe.
"""

import sys

from benchmarks.neighbours.cases import CASES
from benchmarks.neighbours.probe import ProbedMesh
from benchmarks.report import conclude, options

TARGET_SECONDS = 1


def main(names, scale):
    phases = []
    for name in names:
        with ProbedMesh(scale) as mesh:
            CASES[name](mesh)
        phases += mesh.phases
    header = ("Neighbour", "Takes, s", "Probes", "Longest wait, s", "Leader CPU, s", "Store CPU, s", "Takeovers")
    rows = [phase.row for phase in phases]
    longest = max(probe.seconds for phase in phases for probe in phase.probes)
    targets = {
        f"no probe waits more than {TARGET_SECONDS} s": longest <= TARGET_SECONDS,
        "no leader is deposed": not any(phase.takeovers for phase in phases),
    }
    return conclude(f"A probe run beside each neighbour, at scale {scale:g}", [header, *rows], targets)


if __name__ == "__main__":
    args = options(
        __doc__,
        only=(",".join(CASES), "the cases to run"),
        scale=(1.0, "multiplies every size"),
    )
    if unknown := set(args.only.split(",")) - CASES.keys():
        sys.exit(f"{', '.join(sorted(unknown))}: not among {', '.join(CASES)}")
    sys.exit(main(args.only.split(","), args.scale))
