"""This module serves a small real model with llama.cpp on loopback. `.ci/install llama` installs both.

with LlamaServer() as server:
    ...  # model: server.model, base_url: server.url
"""

import os
import re
import tempfile
from contextlib import ExitStack
from pathlib import Path

import httpx2
import pytest

from rolemesh_broker.process.process_group import ProcessGroup
from tests.support.external import TOOLS, program
from tests.support.processes import until

TEMPLATE = Path(__file__).with_name("llama_model") / "chat.jinja"


class LlamaServer:
    """The server takes one request at a time and has no prompt cache, so its replies at temperature 0 are repeatable.

    It has one thread, because threads that wait for each other are very slow on a busy machine.
    """

    model = "SmolLM2-360M-Instruct"

    def __init__(self, context=4096):
        self.context = context

    def __enter__(self):
        weights = TOOLS / f"{self.model}.gguf"
        if not weights.exists():
            pytest.fail(f"{weights} is missing: run .ci/install llama")
        command = [
            *(program("llama-server"), "--model", str(weights), "--offline", "--host", "127.0.0.1", "--port", "0"),
            *("--ctx-size", str(self.context), "--parallel", "1", "--no-cache-prompt", "--threads", "1"),
            *("--jinja", "--chat-template-file", str(TEMPLATE)),
        ]
        with ExitStack() as running:
            folder = Path(running.enter_context(tempfile.TemporaryDirectory(prefix="llama-")))
            self._log = folder / "server.log"
            with self._log.open("wb") as log:
                self._group = ProcessGroup(
                    command, cwd=folder, env=os.environ, stdout=log.fileno(), stderr=log.fileno()
                )
            running.callback(self._group.kill)
            self.url = f"{until(self._address)}/v1"
            self._running = running.pop_all()
        return self

    def __exit__(self, *_):
        self._running.close()

    @property
    def log(self):
        return self._log.read_text("utf-8", "replace")

    def _address(self):
        """Return the server's URL, or None until the model is loaded."""
        assert self._group.process.poll() is None, self.log
        found = re.search(r"listening on (http://127\.0\.0\.1:[1-9]\d*)\s", self.log)
        return found[1] if found and httpx2.get(f"{found[1]}/health", trust_env=False).is_success else None
