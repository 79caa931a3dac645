"""Measures whole commands, from their start to their exit."""

import json
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path
from statistics import median

import psutil
from ruamel.yaml import YAML

from benchmarks.clusters import temporary_folder
from benchmarks.report import spread
from benchmarks.speed.cost import MB
from benchmarks.speed.section import Section, Target
from tests.support.cluster import clean_environment
from tests.support.paths import ROOT
from tests.support.provider import Provider, text

ROLEMESH = Path(sys.executable).with_name("rolemesh")
EXAMPLE = "examples/support"
FIRST_RUN = f"run triage --mesh {EXAMPLE}/mesh.yaml --inputs {EXAMPLE}/tickets.jsonl"


def _seconds(words):
    with temporary_folder() as folder:
        generated = shutil.ignore_patterns(".*", "__pycache__")
        shutil.copytree(ROOT / EXAMPLE, folder / EXAMPLE, ignore=generated)
        command = [ROLEMESH, *words.split()]
        began = time.perf_counter()
        done = subprocess.run(command, cwd=folder, env=clean_environment(), capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"rolemesh {words} failed:\n{done.stderr}")
        return time.perf_counter() - began


def _up(roles):
    """Return the seconds from the start of `up` to a first result, and the MB that its processes then have."""
    kinds = [{"handler": "roles:echo"}, {"model": "local", "prompt": "Answer."}]
    with temporary_folder() as folder, Provider(lambda _: text("Hello.")) as provider:
        mesh = {
            "name": "many",
            "models": {"local": {"model": "local", "base_url": provider.url}},
            "roles": {f"role{n}": kinds[n % 2] for n in range(roles)},
            "workflows": {"all": {"steps": {f"step{n}": {"role": f"role{n}"} for n in range(roles)}}},
        }
        YAML().dump(json.loads(json.dumps(mesh)), folder / "mesh.yaml")
        (folder / "roles.py").write_text("def echo(value):\n    return value\n")
        here = {"cwd": folder, "env": clean_environment(), "text": True}
        began = time.perf_counter()
        with subprocess.Popen([ROLEMESH, "up", "--port", "0", "--api-port", "0"], stderr=subprocess.PIPE, **here) as up:
            try:
                if not any(" is up with " in line for line in up.stderr):
                    raise SystemExit("rolemesh up failed")
                threading.Thread(target=up.stderr.read, daemon=True).start()
                subprocess.run([ROLEMESH, "run", "all", "--input", '"Hi"'], check=True, capture_output=True, **here)
                seconds = time.perf_counter() - began
                command = psutil.Process(up.pid)
                processes = [command, *command.children(recursive=True)]
                return seconds, sum(each.memory_full_info().pss for each in processes) / MB
            finally:
                up.terminate()
                up.wait()


def startup(effort):
    _seconds("--help")
    seen = {
        "`rolemesh --help`": ([_seconds("--help") for _ in range(3 * effort.rounds)], 0.3),
        "The README's first run": ([_seconds(FIRST_RUN) for _ in range(effort.rounds)], 3),
    }
    roles = effort.size(50)
    seconds, memory = zip(*(_up(roles) for _ in range(effort.rounds)), strict=True)
    seen[f"`up` with {roles} roles, to the first result"] = (seconds, 10)
    return Section(
        "Start-up",
        "From the start of an installed command to its exit. The first run is on a new copy of the example each time, "
        "so it starts and stops a store, an orchestrator and the workers. Half of the roles of `up` are handlers, and "
        "half are model roles. Its first result is that of a `rolemesh run` with a step for each role, which starts "
        f"once the mesh is up. All processes of `up` then have {spread(memory, 0)} MB, with shared pages counted once.",
        [[("Command", "Seconds"), *((name, spread(seconds, 2)) for name, (seconds, _) in seen.items())]],
        [Target(name, median(seconds), bound, "{:.2f} s") for name, (seconds, bound) in seen.items()]
        + [Target("The memory of `up`", median(memory), 1000, "{:.0f} MB")],
    )
