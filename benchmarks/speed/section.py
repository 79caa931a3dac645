"""What a workload is given, and what it gives back."""

import textwrap
from dataclasses import dataclass

from benchmarks.report import table


@dataclass(frozen=True)
class Effort:
    rounds: int = 3
    scale: float = 1

    def size(self, full):
        return max(1, round(full * self.scale))

    @property
    def flags(self):
        return "".join(f" --{name} {value:g}" for name, value in vars(self).items() if value != getattr(Effort, name))


@dataclass(frozen=True)
class Target:
    name: str
    value: float
    bound: float
    form: str
    at_least: bool = False

    @property
    def met(self):
        return self.value >= self.bound if self.at_least else self.value <= self.bound

    @property
    def row(self):
        bound = f"{'At least' if self.at_least else 'At most'} {self.form.format(self.bound)}"
        return self.name, bound, self.form.format(self.value), "Yes" if self.met else "**No**"


@dataclass(frozen=True)
class Section:
    title: str
    method: str
    tables: list
    targets: list[Target]

    def markdown(self, command):
        targets = [("Target", "Bound", "Measured", "Met"), *(target.row for target in self.targets)]
        method = textwrap.fill(self.method, 120, break_on_hyphens=False)
        return "\n\n".join([f"## {self.title}", f"`{command}`", method, *map(table, [*self.tables, targets])]) + "\n"


def check(outputs, expected, what):
    if outputs != expected:
        raise SystemExit(f"{what} gave wrong outputs")
