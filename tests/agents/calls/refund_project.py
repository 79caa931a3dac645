"""A mesh whose roles delegate and refund, a model that words each reply differently, and a way to deploy edits."""

import json
import threading
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count

from rolemesh.testing import Harness
from rolemesh_agents.roles.loaded import LoadedRole
from rolemesh_agents.roles.overrides import Overrides
from rolemesh_agents.worker.worker import Worker
from rolemesh_broker.process.mesh_file import read_mesh
from rolemesh_broker.process.settings import Settings
from rolemesh_broker.store.connection import Connection
from tests.support.cluster import write_project
from tests.support.provider import Provider, call, calls

CODE = '''
    import asyncio
    import json
    from pathlib import Path

    from rolemesh import CallFailed, PermanentError

    HERE = Path(__file__).parent

    async def refund(order: str, memo: str, ctx) -> str:
        """Refund an order."""
        with (HERE / "refunds").open("a") as file:
            print(json.dumps([ctx.run_id, order]), file=file)
        return "refunded"

    async def notify(memo: str) -> str:
        """Tell the customer."""
        return "sent"

    def prompt():
        return (HERE / "prompt").read_text()

    async def clerk(_, ctx):
        note = ctx.board.get("note")
        memo = await ctx.ask("main", f"Write a memo for the refund. The note is {note}.", system=f"memo: {prompt()}")
        await ctx.tool("refund", order="clerk", memo=memo)
        return await ctx.ask("main", f"Refund the rest. Note: {note}.", system=f"rest: {prompt()}", tools=["refund"])

    async def insistent(order, ctx):
        for tries_left in (2, 1, 0):
            try:
                return await ctx.delegate("booker", order)
            except CallFailed:
                if not tries_left:
                    raise

    async def editor(note, ctx):
        await ctx.tool("confirm", memo=note)
        ctx.board["note"] = note

    async def charger(order: dict, ctx):
        await ctx.tool("refund", order=order["id"], memo="before the address")
        if order["address"] == "?":
            raise PermanentError("no such address")
        return order["address"]

    async def checker(item: str):
        if item.startswith("bad"):
            raise PermanentError("a bad item")
        return item

    async def totaller(items, ctx):
        await ctx.tool("refund", order="total", memo=json.dumps(items))
        return items

    async def voter(_, ctx):
        await ctx.tool("refund", order="vote", memo="")
        return ctx.task_id

    async def unsteady(_, ctx):
        await ctx.tool("refund", order="unsteady", memo=prompt())
        raise PermanentError("it failed after the write")

    async def garble(order: str, ctx) -> int:
        """Refund an order, and return what its type does not allow."""
        return await refund(order, "", ctx)

    async def garbler(_, ctx):
        await ctx.tool("garble", order="garbled")

    async def lister(_, ctx):
        """Its first item is not journalled, so a later attempt may begin with another."""
        memos = []
        for order in json.loads(prompt()):
            memos.append(await ctx.ask("main", f"Write a memo for the order called {order}.", system="memo: Write."))
            await ctx.tool("refund", order="listed", memo=memos[-1])
            await ctx.tool("notify", memo="done")
        return memos

    async def announcer(_, ctx):
        ctx.emit("announced")

    async def restless(_, ctx):
        await ctx.delegate(json.loads(prompt())[0], prompt())
        await ctx.tool("notify", memo="done")

    async def reader(_, ctx):
        memo = await ctx.ask("main", f"Write a memo on the {ctx.board.get('note')} note.", system="memo: Write.")
        checked = await ctx.delegate("checker", memo)
        if ctx.attempt == 1:
            raise ConnectionError("the retry reads the blackboard again")
        return checked

    async def merger(_, ctx):
        merged = await ctx.ask("main", f"Add a line to this log: {ctx.board.get('log')}", system="memo: Write.")
        await ctx.tool("confirm", memo="merging")
        ctx.board["log"] = merged
        return merged

    async def critic(asked):
        fault = {"location": "all", "kind": "tone", "severity": "major", "suggestion": "Be kind."}
        return {"verdict": "pass"} if asked["round"] > 1 else {"verdict": "revise", "findings": [fault]}

    async def drafter(text, ctx):
        await ctx.delegate("totaller", [])
        if ctx.revision:
            await ctx.delegate("totaller", [])  # A model does this: it calls again after the recorded turns.
            if text == "bad":
                raise PermanentError("the revision failed")
        return f"revised: {bool(ctx.revision)}"

    async def stall(order: str, memo: str, ctx) -> str:
        """Refund once for each idempotency key. A run's first call then hangs."""
        first = not list(HERE.glob(f"{ctx.run_id}.*"))
        if not (mark := HERE / f"{ctx.run_id}.{ctx.idempotency_key}").exists():
            mark.touch()
            await refund(order, memo, ctx)
        await asyncio.sleep(30 if first else 0)
        return "refunded"

    async def stall_with_reason(order: str, memo: str, reason: str, ctx) -> str:
        """A later version of the tool, with one more argument."""
        return await refund(order, memo, ctx)

    async def staller(_, ctx):
        return await ctx.tool("stall", order="stalled", memo="")
'''

PLANS = {
    "lead": ["refund", "payer", "notify", "clerk"],
    "payer": ["refund", "booker"],
    "booker": ["refund"],
    "direct": ["refund", "notify"],
    "rest": ["refund"],
    "memo": [],
    "keyed": ["stall_safely"],
}
"""What each model calls, in turn, by the first word of its prompt."""


def mesh_spec(url):
    def model(name, **more):
        return {"model": "main", "prompt": f"{name}: Do the work.", "description": "Refunds.", **more}

    def handler(name, **more):
        return {"handler": f"refunding:{name}", **more}

    roles = {
        "lead": model("lead", tools=["refund", "notify"], delegates=["payer", "clerk"], reads=["note"]),
        "payer": model("payer", tools=["refund"], delegates=["booker"], reads=["note"]),
        "booker": model("booker", tools=["refund"], reads=["note"]),
        "direct": model("direct", tools=["refund", "notify"], reads=["note"]),
        "clerk": handler("clerk", tools=["refund"], reads=["note"], description="Refunds."),
        "insistent": handler("insistent", delegates=["booker"]),
        "garbler": handler("garbler", tools=["garble"]),
        "lister": handler("lister", tools=["refund", "notify"]),
        "editor": handler("editor", tools=["confirm"]),
        "restless": handler("restless", tools=["notify"], delegates=["payer", "checker", "announcer"]),
        **{name: handler(name, tools=["refund"]) for name in ("charger", "totaller", "voter", "unsteady")},
        "reader": handler("reader", delegates=["checker"], reads=["note"]),
        "merger": handler("merger", tools=["confirm"]),
        "drafter": handler("drafter", delegates=["totaller"]),
        "keyed": model("keyed", tools=["stall_safely"]),
        "staller": handler("staller", tools=["stall"]),
        **{name: handler(name) for name in ("checker", "announcer", "critic")},
    }
    edits = {
        "edit1": {"role": "editor", "input": "first"},
        "edit2": {"role": "editor", "input": "second", "needs": ["edit1"]},
    }
    items = {"role": "checker", "for_each": "{{ input }}", "on_error": "continue"}
    total = {"role": "totaller", "input": "{{ steps.items.output }}"}
    stall = {"handler": "refunding:stall", "approval": "none", "timeout": "0.1s"}
    board = {"note": {"owner": "editor"}}
    workflows = {
        "lead": {"board": board, "steps": {"work": {"role": "lead"}, **edits}},
        "alone": {"steps": {"work": {"role": "lead"}}},
        "direct": {"board": board, "steps": {"work": {"role": "direct"}, "edit1": edits["edit1"]}},
        "read": {
            "board": board,
            "steps": {"work": {"role": "reader"}, "edit1": edits["edit1"]},
            "output": "{{ steps.work.output }}",
        },
        "merged": {
            "board": {"log": {"owner": "merger"}},
            "steps": {"lines": {"role": "merger", "for_each": "{{ input }}"}},
            "output": "{{ steps.lines.output }}",
        },
        "reviewed": {"steps": {"work": {"role": "drafter", "review": {"role": "critic"}}}},
        "items": {"steps": {"items": items, "total": total}, "output": "{{ steps.total.output }}"},
        "nested": {"steps": {"inner": {"workflow": "items"}}, "output": "{{ steps.inner.output }}"},
        "undone": {
            "steps": {
                "hold": {"role": "checker", "input": "held", "undo": {"role": "checker", "input": "released"}},
                "pay": {"role": "totaller", "input": [], "needs": ["hold"]},
                "ship": {"role": "checker", "input": "bad", "needs": ["pay"]},
            }
        },
        "tied": {"steps": {"poll": {"vote": {"roles": ["voter", "voter"]}}}},
        "tied_for_a_person": {"steps": {"poll": {"vote": {"roles": ["voter", "voter"]}, "on_error": "human"}}},
        "typed": {"input": {"type": "integer"}, "steps": {"work": {"role": "checker"}}},
    }
    return {
        "name": "refunds",
        "models": {"main": {"model": "main", "base_url": url}},
        "tools": {
            "refund": {"handler": "refunding:refund", "approval": "none"},
            "garble": {"handler": "refunding:garble", "approval": "none"},
            "stall": stall,
            "stall_safely": stall | {"effect": "idempotent"},
            "notify": {"handler": "refunding:notify"},
            "confirm": {"handler": "refunding:notify"},
        },
        "roles": {name: role | {"retries": 1, "backoff": "0.01s", "breaker": False} for name, role in roles.items()},
        "workflows": workflows,
    }


class RewordingModel:
    """A model that makes the next call of its plan that has not yet worked, in other words each time."""

    def __init__(self):
        self._wordings = count()
        self.fault = lambda name, done: None
        """Gives a response in place of the reply, for a model that has made this many of its calls."""

    def __call__(self, request):
        name = request.messages[0]["content"].partition(":")[0]
        results = [message["content"] for message in request.messages if message["role"] == "tool"]
        done = sum("error" not in result.lower() for result in results)
        words = f"wording {next(self._wordings)}"
        if response := self.fault(name, done):
            return response
        if done == len(PLANS[name]):
            return json.dumps({"said": words}) if "JSON" in request.messages[0]["content"] else words
        tool = PLANS[name][done]
        refund = {"order": name, "memo": words}
        arguments = {"refund": refund, "stall_safely": refund, "notify": {"memo": words}}.get(tool, {"input": words})
        return calls(call(tool, arguments))


class Project:
    """The files, the provider and the record of refunds."""

    def __init__(self, folder, provider):
        self.folder, self.provider, self.spec = folder, provider, mesh_spec(provider.url)
        self.model = provider.script = RewordingModel()
        self.file = write_project(folder, json.dumps(self.spec), refunding=CODE)
        self.set_handler_prompt("Do the work, and be brief about it.")
        (folder / "refunds").touch()

    def edit(self, role, **changes):
        self.spec["roles"][role] |= changes
        self._replace(self.file, json.dumps(self.spec))

    def set_handler_prompt(self, text):
        self._replace(self.folder / "prompt", text)

    def _replace(self, path, text):
        (self.folder / "draft").write_text(text)
        (self.folder / "draft").replace(path)

    def refunds(self, run):
        lines = map(json.loads, (self.folder / "refunds").read_text().split("\n")[:-1])
        return sorted(order for run_id, order in lines if run_id.partition("~")[0] == run.id)


class RedeployableHarness(Harness):
    """A mesh in this process, whose workers can be replaced."""

    def __init__(self, mesh_file):
        super().__init__(mesh_file, live=True)
        self._overrides = Overrides(replay_seconds=0.2)

    def deploy(self, role):
        """Cut the role's attempts off at once, and start a worker on today's mesh.yaml."""
        self._workers[role].drain(0)
        connection = Connection(self.redis_url, "refunds")
        loaded = LoadedRole(read_mesh(self._file, lambda _: True), self._file, role, self._overrides)
        worker = Worker(loaded, Settings.load(redis_url=self.redis_url), connection, recycles=False)
        worker.open()
        self._workers[role] = worker
        thread = threading.Thread(target=worker.run, daemon=True)
        thread.start()
        for cleanup in (connection.close, thread.join, partial(worker.drain, 0)):
            self._running.callback(cleanup)


@contextmanager
def refunding(folder):
    with ExitStack() as running:
        project = Project(folder, running.enter_context(Provider()))
        mesh = running.enter_context(RedeployableHarness(project.file))
        mesh.project = project
        yield mesh
