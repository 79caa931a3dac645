"""Starts local stacks that run fake_process.py. As a script, it is a command that stays attached until stdin ends."""

import json
import signal
import sys
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from rolemesh.local import Stack
from rolemesh.local.channel import Program
from rolemesh.local.stack import attach_programs

FAKE_PROCESS = str(Path(__file__).with_name("fake_process.py"))


def attached(folder: Path, **behaviours: str) -> AbstractContextManager[Stack]:
    programs = {}
    for name, behaviour in behaviours.items():
        kind = "orchestrator" if name == "orchestrator" else "worker"
        programs[name] = Program(kind, [sys.executable, "-S", FAKE_PROCESS, kind, behaviour])
    return attach_programs(folder / "mesh.yaml", programs)


def events(folder: Path, name: str, event: str) -> list[dict[str, Any]]:
    log = folder / ".rolemesh/logs" / f"{name}.log"
    lines = log.read_text().split("\n")[:-1] if log.exists() else []
    return [json.loads(line) for line in lines if line.startswith("{") and event in line]


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits these as ignored.
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    print("waiting", flush=True)
    sys.stdin.readline()
    with attached(Path.cwd(), orchestrator="plain", writer="parent") as stack:
        print(json.dumps({"url": stack.url, "joined": stack.joined, "pids": stack.pids()}), flush=True)
        sys.stdin.read()
