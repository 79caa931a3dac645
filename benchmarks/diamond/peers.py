"""The systems that are compared. Each has a Valkey of its own, with the same settings.

A peer is built from an ExitStack and the store's settings. It has a `name`, the `pids` of all that it started, and
`run(payloads)`, which gives the outputs in order.
"""

import sys
from pathlib import Path

from celery.result import ResultSet

from benchmarks.diamond import canvas
from benchmarks.rig import cluster_of, outputs_of, pids_of, scratch
from rolemesh.local.valkey import Valkey
from rolemesh_broker.process.tether import Tethered
from tests.cluster import clean_environment


class Rolemesh:
    """An orchestrator and one worker for each of five roles."""

    name = "Rolemesh"

    def __init__(self, stack, store_config):
        steps = {
            "a": {"role": "a"},
            **{name: {"role": name, "input": "{{ steps.a.output }}"} for name in "bcd"},
            "e": {"role": "e", "input": [f"{{{{ steps.{name}.output }}}}" for name in "bcd"]},
        }
        handlers = dict.fromkeys("abcd", "handlers:echo") | {"e": "handlers:first"}
        mesh = {
            "roles": {name: {"handler": handler, "concurrency": 500} for name, handler in handlers.items()},
            "workflows": {"diamond": {"steps": steps, "output": "{{ steps.e.output }}"}},
        }
        self._cluster = stack.enter_context(cluster_of(mesh, store_config=store_config))
        self._cluster.up()
        self.pids = pids_of(self._cluster)

    def run(self, payloads):
        return outputs_of(self._cluster, "diamond", payloads)


class CeleryCanvas:
    """One prefork worker with a child for each core, and the Redis backend. It acknowledges early and logs no task."""

    name = "Celery canvas"

    def __init__(self, stack, store_config):
        store = stack.enter_context(Valkey(stack.enter_context(scratch()), config=store_config))
        canvas.app.conf.update(broker_url=store.url, result_backend=store.url)
        command = [sys.executable, "-m", "celery", "--quiet", "--app", canvas.__name__, "worker", "--pool", "prefork"]
        worker = Tethered(
            [*command, "--without-gossip", "--without-mingle", "--without-heartbeat"],
            cwd=Path.cwd(),
            env=clean_environment(CELERY_BROKER_URL=store.url, CELERY_RESULT_BACKEND=store.url),
            stdout=sys.stderr.fileno(),
            stderr=sys.stderr.fileno(),
        )
        stack.callback(worker.kill)
        self.pids = [store.pid, worker.process.pid]

    def run(self, payloads):
        return ResultSet([canvas.diamond(payload).delay() for payload in payloads]).join_native(timeout=600)


PEERS = [Rolemesh, CeleryCanvas]
