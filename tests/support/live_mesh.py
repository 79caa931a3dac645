"""A running mesh whose models are the scriptable provider, over HTTP."""

import time
from contextlib import contextmanager
from textwrap import dedent

import pytest
import redis

from rolemesh import RunFailed
from rolemesh.testing import Harness
from rolemesh_broker.store.keys import Keys
from tests.support.cluster import write_project
from tests.support.processes import until
from tests.support.provider import Provider, calls


class LiveMesh(Harness):
    provider: Provider

    def script(self, script):
        """Gives the list that the requests from now on will be in."""
        self.provider.script, self.provider.requests = script, []
        return self.provider.requests

    def start(self, role, input="Go.", **options):
        return self.client.submit(f"_{role}", input, **options)

    def holds(self, model):
        """Whether the store makes every worker wait with this model."""
        with redis.from_url(self.redis_url, protocol=2) as store:
            ends = store.hget(Keys(self._document.mesh.name).hold + model, "until")
        return float(ends or 0) > time.time() * 1000

    def failure(self, role, input="Go."):
        with pytest.raises(RunFailed) as failed:
            self.call(role, input)
        return failed.value.error


@contextmanager
def live_mesh(folder, mesh, **stand_ins):
    """URL in the mesh's text stands for the provider's."""
    with Provider() as provider:
        mesh_file = write_project(folder, dedent(mesh).replace("URL", f'"{provider.url}"'))
        with LiveMesh(mesh_file, live=True, **stand_ins) as running:
            running.provider = provider
            yield running


def by_turn(*responses):
    """A script that goes by the conversation, so a retry gets what its turn has. The last one repeats."""
    return lambda request: responses[min(request.turn, len(responses) - 1)]


def calling(*made):
    """A script that makes these calls at once, and then ends."""
    return by_turn(calls(*made), "Done.")


def told(request):
    """The tool results in a request."""
    return [message["content"] for message in request.messages if message["role"] == "tool"]


def questions(client, run, count=1):
    """Waits until the run has this many open."""
    return until(lambda: len(found := list(client.approvals(run=run.id))) == count and found)
