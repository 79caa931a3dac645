"""Defines what a workload takes, an `Effort`, and what it returns, a `Section` of docs/performance.md."""

import textwrap
from dataclasses import dataclass

from benchmarks.report import table


@dataclass(frozen=True)
class Effort:
    """How many rounds to measure, and by how much to scale every size."""

    rounds: int = 3
    scale: float = 1

    def size(self, full):
        return max(1, round(full * self.scale))

    @property
    def flags(self):
        return "".join(f" --{name} {value:g}" for name, value in vars(self).items() if value != getattr(Effort, name))


@dataclass(frozen=True)
class Target:
    """A measured value and the bound that it should keep to."""

    name: str
    value: float
    bound: float
    form: str
    at_least: bool = False

    @property
    def met(self):
        return self.value >= self.bound if self.at_least else self.value <= self.bound

    def __str__(self):
        bound = f"{'at least' if self.at_least else 'at most'} {self.form.format(self.bound)}"
        return f"{self.name} is {self.form.format(self.value)}, and should be {bound}"


@dataclass(frozen=True)
class Section:
    """The results of one workload, with its method."""

    title: str
    method: str
    tables: list
    targets: list[Target]

    def markdown(self, command):
        method = textwrap.fill(self.method, 120, break_on_hyphens=False)
        return "\n\n".join([f"## {self.title}", f"`{command}`", method, *map(table, self.tables)]) + "\n"


def check(outputs, expected, what):
    if outputs != expected:
        raise SystemExit(f"{what} gave wrong outputs")
