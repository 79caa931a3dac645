"""Each class here calls the mesh through one interface.

`run` starts the workflow `echo` on a text, and waits for its result. `read` gets what the interface offers about an
ended run, with the calls of the task at `task` if that is given. Both return what the caller then sees.
"""

import json
import secrets

from tests.support.cluster import rolemesh


class PythonClient:
    def __init__(self, client):
        self._client = client

    def run(self, text):
        return self._client.submit("echo", text).result(60)

    def read(self, run_id, task):
        run = self._client.get(run_id)
        run.steps()
        if task:
            run.journal(task)
        return run.info().output


class CommandLine:
    """Each command is a new process, which uses Redis."""

    def __init__(self, cluster):
        self._cluster = cluster

    def _command(self, *words, **options):
        return rolemesh(*words, cwd=self._cluster.folder, env=self._cluster.env, check=True, **options).stdout

    def run(self, text):
        return self._command("run", "echo", "--inputs", "-", input=json.dumps(text))

    def read(self, run_id, task):
        if task:
            return self._command("runs", "show", run_id, "--journal", task)
        return self._command("runs", "show", run_id)


class _OverHttp:
    def __init__(self, http):
        self._http = http

    def _get(self, url, **query):
        return self._http.get(url, params=query).raise_for_status()

    def _post(self, url, body, headers=None):
        return self._http.post(url, json=body, headers=headers).raise_for_status()


class HttpApi(_OverHttp):
    def run(self, text):
        run_id = self._post("/v1/runs", {"workflow": "echo", "input": text}).json()["id"]
        return self._get(f"/v1/runs/{run_id}", wait=60).json()["output"]

    def read(self, run_id, task):
        self._get(f"/v1/runs/{run_id}/steps", all=True).json()
        if task:
            self._get(f"/v1/runs/{run_id}/journal", path=task).json()
        return self._get(f"/v1/runs/{run_id}").json()["output"]


class Console(_OverHttp):
    def run(self, text):
        """Post the form, follow the run's text until it ends, and load the run's page."""
        posted = self._http.post("/new-run?workflow=echo", data={"input": json.dumps(text), "input:mode": "json"})
        run_id = posted.next_request.url.params["id"]
        self._get("/run/text", id=run_id)
        return self._get("/run", id=run_id).text.partition("Output")[2]

    def read(self, run_id, task):
        return self._get("/run", id=run_id, step=task or "").text


class ChatCompletions(_OverHttp):
    read = None

    def run(self, text):
        """A long text is sent as a chat in which each message has 2,000 characters of it."""
        parts = [text[start : start + 2000] for start in range(0, len(text), 2000)]
        messages = [{"role": "assistant" if n % 2 else "user", "content": part} for n, part in enumerate(parts)]
        body = {"model": "echo", "messages": [*messages[:0:-1], messages[0]]}
        return self._post("/v1/chat/completions", body).json()["choices"][0]["message"]["content"]


class Mcp(_OverHttp):
    def _call(self, tool, **arguments):
        body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": tool, "arguments": arguments}}
        events = self._post("/mcp", body, {"Accept": "application/json, text/event-stream"}).text
        return json.loads(events.rpartition("data: ")[2])["result"]["structuredContent"]["output"]

    def run(self, text):
        return self._call("echo", input=text)

    def read(self, run_id, _task):
        return self._call("get-run", run_id=run_id)


class A2a(_OverHttp):
    def _call(self, workflow, method, **params):
        body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        result = self._post(f"/a2a/{workflow}", body, {"A2A-Version": "1.0"}).json()["result"]
        return result.get("task", result)["artifacts"][0]["parts"][0]["text"]

    def run(self, text):
        message = {"messageId": secrets.token_hex(), "role": "ROLE_USER", "parts": [{"text": text}]}
        return self._call("echo", "SendMessage", message=message)

    def read(self, run_id, _task):
        """The benchmark names each run that it reads after its workflow."""
        return self._call(run_id, "GetTask", id=run_id)
