"""Stands in for a worker or an orchestrator: `fake_process.py KIND BEHAVIOUR`."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

kind, behaviour = sys.argv[1:]


def log(event: str, **fields: object) -> None:
    sys.stderr.write(json.dumps({"event": event, "pid": os.getpid(), **fields}) + "\n")


def store_answers() -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", urlsplit(os.environ["ROLEMESH_REDIS_URL"]).port)) == 0


def record(line: str) -> None:
    with Path("stops").open("a") as stops:
        stops.write(line + "\n")


signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGUSR2})
log("starting")
if behaviour == "mistaken" and not os.environ.get("FIXED"):
    print("a handler's own print")
    print("mesh.yaml:3: no module 'rols'\n\nDid you mean 'roles'?", file=sys.stderr)
    sys.exit(2)
if behaviour == "crashing":
    raise RuntimeError("no GPU")
if behaviour == "parent":
    subprocess.Popen(["sleep", "600"])
shown = {name: value for name, value in os.environ.items() if name.startswith(("ROLEMESH_", "WHO"))}
log(f"{kind} ready", env=shown, cwd=str(Path.cwd()))

while True:
    number = signal.sigwait({signal.SIGTERM, signal.SIGUSR2})
    if number == signal.SIGUSR2:
        for _ in range(50_000):
            sys.stderr.write("x" * 199 + "\n")
        Path("flooded").touch()
    elif behaviour == "stubborn":
        record(f"{kind} refused")
    else:
        record(f"{kind} stopped {'before' if store_answers() else 'after'} the store")
        sys.exit(0)
