"""This module runs a mesh as real processes on its own store. Nothing restarts a process that a test stops."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from textwrap import dedent

import redis

from rolemesh import Client
from rolemesh.local.store.valkey import Valkey
from rolemesh_broker.process.mesh_file import for_client, read_mesh
from rolemesh_broker.process.process_group import ProcessGroup
from rolemesh_broker.store.connection import pool_parameters
from rolemesh_broker.store.keys import Keys
from tests.support.processes import until

ROLEMESH = [sys.executable, "-P", "-m", "rolemesh"]


def clean_environment(**extra):
    return {name: value for name, value in os.environ.items() if not name.startswith(("ROLEMESH_", "OTEL_"))} | extra


def write_project(folder, mesh, **modules):
    """Write mesh.yaml and Python modules, each from indented text. Return the path of mesh.yaml."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, source in modules.items():
        (folder / f"{name}.py").write_text(dedent(source), "utf-8")
    (folder / "mesh.yaml").write_text(dedent(mesh), "utf-8")
    return folder / "mesh.yaml"


def rolemesh(*words, cwd, env=None, **options):
    """Run a `rolemesh` command, and wait for it to end."""
    command = [*ROLEMESH, *map(str, words)]
    env = clean_environment(**env or {})
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, encoding="utf-8", **options)


def json_lines(text):
    return [json.loads(line) for line in text.split("\n") if line]


class Process:
    """A Process is a `rolemesh` command that runs in the background and logs to a file."""

    def __init__(self, words, folder, env, log):
        self.log = log
        with log.open("ab") as file:
            self._group = ProcessGroup(
                [*ROLEMESH, *words], cwd=folder, env=env, stdout=file.fileno(), stderr=file.fileno()
            )
        self.pid = self._group.process.pid

    def events(self, name=None):
        """Return the log events so far, or only those with this name."""
        lines = self.log.read_text("utf-8", "replace").split("\n")[:-1]
        found = [json.loads(line) for line in lines if line.startswith("{")]
        return [event for event in found if name in (None, event["event"])]

    def ready(self):
        until(lambda: ' ready"' in self.log.read_text("utf-8", "replace") or self.status is not None)
        assert self.status is None, self.log.read_text()
        return self

    @property
    def status(self):
        """The exit status, or None while the process runs."""
        return self._group.process.poll()

    def signal(self, number):
        self._group.process.send_signal(number)

    def kill(self):
        self._group.kill()

    def stop(self):
        """Send SIGTERM, and return the exit status."""
        self.signal(signal.SIGTERM)
        return self._group.process.wait(60)


class Cluster:
    """A Cluster starts a store, and then the orchestrators and workers that a test asks for.

    Every process gets `env`, in which ROLEMESH_LEASE shortens all recovery times together. `store` replaces the
    embedded store, and is a context manager with a `url` and a `pid`.
    """

    def __init__(self, mesh_file, *, scratch=None, env=None, store_config=None, store=None):
        self.mesh_file = Path(mesh_file)
        self.folder = Path(scratch or self.mesh_file.parent)
        self.mesh = read_mesh(self.mesh_file, for_client).mesh
        self.keys = Keys(self.mesh.name)
        self.env = dict(env or {})
        self.processes = []
        (self.folder / "store").mkdir(parents=True, exist_ok=True)
        self.store = store or Valkey(self.folder / "store", config=store_config or {})
        self._running = ExitStack()

    def __enter__(self):
        self._running.enter_context(self.store)
        self.env.setdefault("ROLEMESH_REDIS_URL", self.store.url)
        pool = redis.ConnectionPool(**pool_parameters(self.store.url) | {"socket_timeout": None})
        self.redis = self._running.enter_context(redis.Redis.from_pool(pool))
        self.client = self._running.enter_context(Client(self.mesh.name, self.store.url))
        return self

    def __exit__(self, kind, *_):
        for process in self.processes:
            process.kill()
            if kind:
                print(f"--- {process.log.name}\n{process.log.read_text('utf-8', 'replace')[-3000:]}")
        with suppress(ProcessLookupError, TypeError):
            os.kill(self.store.pid, signal.SIGCONT)
        self._running.close()

    def spawn(self, *words, **env):
        """Start a process without waiting for it."""
        log = self.folder / f"{'-'.join(words[:2])}-{len(self.processes)}.log"
        words = [*words, "--mesh", str(self.mesh_file)]
        self.processes.append(Process(words, self.folder, clean_environment(**self.env | env), log))
        return self.processes[-1]

    def orchestrator(self, **env):
        return self.spawn("orchestrator", **env).ready()

    def worker(self, role, **env):
        process = self.spawn("worker", role, **env).ready()
        self._until_joined(role, process)
        return process

    def up(self, *roles):
        """Start an orchestrator, and a worker for each of these roles (by default, all). Return them by name."""
        started = {role: self.spawn("worker", role) for role in roles or self.mesh.roles}
        orchestrator = self.spawn("orchestrator").ready()
        for role, process in started.items():
            self._until_joined(role, process.ready())
        until(lambda: self.client.status().leader)
        return started | {"orchestrator": orchestrator}

    def _until_joined(self, role, process):
        until(lambda: process.pid in self.role(role).pids or process.status is not None)

    def role(self, name):
        return self.client.status([name]).roles[name]

    def cli(self, *words, **options):
        return rolemesh(*words, "--mesh", self.mesh_file, cwd=self.folder, env=self.env, **options)
