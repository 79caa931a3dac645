"""Measures whole commands, from their start to their exit."""

import shutil
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from benchmarks.clusters import temporary_folder
from benchmarks.report import spread
from benchmarks.speed.section import Section, Target
from tests.support.cluster import clean_environment
from tests.support.paths import ROOT

EXAMPLE = "examples/support"
FIRST_RUN = f"run triage --mesh {EXAMPLE}/mesh.yaml --inputs {EXAMPLE}/tickets.jsonl"


def _seconds(words):
    with temporary_folder() as folder:
        generated = shutil.ignore_patterns(".*", "__pycache__")
        shutil.copytree(ROOT / EXAMPLE, folder / EXAMPLE, ignore=generated)
        command = [Path(sys.executable).with_name("rolemesh"), *words.split()]
        began = time.perf_counter()
        done = subprocess.run(command, cwd=folder, env=clean_environment(), capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"rolemesh {words} failed:\n{done.stderr}")
        return time.perf_counter() - began


def startup(effort):
    _seconds("--help")
    seen = {
        "`rolemesh --help`": ([_seconds("--help") for _ in range(3 * effort.rounds)], 0.3),
        "The README's first run": ([_seconds(FIRST_RUN) for _ in range(effort.rounds)], 6),
    }
    return Section(
        "Start-up",
        "From the start of an installed command to its exit. The first run is on a new copy of the example each time, "
        "so it starts and stops a store, an orchestrator and the workers.",
        [[("Command", "Seconds"), *((name, spread(seconds, 2)) for name, (seconds, _) in seen.items())]],
        [Target(name, median(seconds), bound, "{:.2f} s") for name, (seconds, bound) in seen.items()],
    )
