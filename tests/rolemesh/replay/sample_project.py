"""One mesh with a workflow for each thing that a replay must cope with."""

from tests.support.cluster import write_project

MESH = """
name: sample
models:
  small: {model: tiny, base_url: "http://127.0.0.1:1/v1"}
tools:
  look: {handler: "handlers:look", effect: read}
  pay: {handler: "handlers:pay"}
  stamp: {handler: "handlers:stamp", approval: none}
roles:
  clerk: {model: small, prompt: Settle the claim., tools: [look, pay], delegates: [upper]}
  upper: {handler: "handlers:upper"}
  flaky: {handler: "handlers:flaky"}
  picky: {handler: "handlers:picky"}
  slow: {handler: "handlers:slow"}
  author: {handler: "handlers:author"}
  critic: {handler: "handlers:critic"}
  planner: {handler: "handlers:planner", description: Plans.}
  scribe: {handler: "handlers:scribe"}
  early: {handler: "handlers:early", reads: [fact]}
  reader: {handler: "handlers:reader", reads: [fact]}
  quitter: {handler: "handlers:quitter"}
  stamper: {handler: "handlers:stamper", tools: [stamp]}
  leaky: {handler: "handlers:leaky"}
  closing: {handler: "handlers:Closing"}
  eager: {handler: "eager:note"}
workflows:
  claim:
    steps: {settle: {role: clerk}}
  chain:
    steps:
      first: {role: upper, input: "{{ input.a }}"}
      mark: {role: stamper, input: "{{ steps.first.output }}"}
      joined: {value: "{{ steps.mark.output }}-{{ input.b }}"}
      last: {role: upper, input: "{{ steps.joined.output }}"}
    output: "{{ steps.last.output }}"
  retried: {steps: {s: {role: flaky}}}
  failing:
    steps:
      a: {role: upper, undo: {role: upper}}
      b: {role: picky, needs: [a], input: "{{ input }}"}
  timed: {steps: {s: {role: slow, timeout: 50ms, retries: 0, on_error: {use: "{{ error.code }}"}}}}
  late: {deadline: 300ms, steps: {s: {role: slow}}}
  endless:
    steps:
      a: {role: upper, undo: {role: upper}}
      b: {role: slow, needs: [a], input: "{{ input }}"}
  items: {steps: {s: {role: picky, for_each: "{{ input }}", on_error: continue}}}
  nested: {steps: {s: {workflow: chain, for_each: "{{ input }}"}}}
  reviewed: {steps: {s: {role: author, review: {role: critic}}}}
  voted: {steps: {s: {vote: {roles: [upper, upper, picky]}}}}
  planned: {steps: {s: {plan: {role: planner, allow: [upper]}}}}
  asked:
    steps:
      q: {human: {question: Which colour?}}
      s: {role: upper, input: "{{ steps.q.output }}"}
  ignored: {steps: {q: {human: {question: Anyone?, expires: 50ms}, on_error: {use: nobody}}}}
  shared:
    board: {fact: {owner: scribe}}
    steps:
      before: {role: early}
      write: {role: scribe}
      after: {role: reader, needs: [write], input: "{{ input }}"}
  cached: {steps: {s: {role: upper, cache: 1h}}}
  handed: {steps: {a: {role: slow}, b: {role: quitter}}}
  leaks: {steps: {s: {role: leaky}}}
  lifelong: {steps: {a: {role: closing}, b: {role: eager}}}
"""

HANDLERS = """
import asyncio, atexit, os, socket, sqlite3, subprocess, threading
from contextlib import suppress
from pathlib import Path
from rolemesh import PermanentError

HERE = Path(__file__).parent

def act(what):
    with (HERE / "acts").open("a") as file:
        file.write(f"{what}\\n")

def look(order: int) -> int:
    act("look")
    return 40

def pay(amount: int) -> str:
    act("pay")
    return "paid"

def stamp(text: str) -> str:
    act("stamp")
    return text

def upper(text: str) -> str:
    return text.upper()

def flaky(text, ctx):
    if ctx.attempt < 3:
        raise OSError("not yet")
    return [ctx.attempt, ctx.now().isoformat(), str(ctx.uuid()), ctx.task_id]

def picky(text):
    if text == "bad":
        raise PermanentError("no")
    return text

async def slow(text):
    await asyncio.sleep(600)

def author(text, ctx):
    return "A wholly different second try" if ctx.revision else "first"

def critic(draft):
    fault = {"location": "all", "kind": "thin", "severity": "major", "suggestion": "More"}
    return {"verdict": "revise", "findings": [fault]} if draft["round"] == 1 else {"verdict": "pass"}

def planner(text):
    return {"steps": [{"id": "one", "role": "upper", "input": {"$from": "input"}}]}

def scribe(text, ctx):
    ctx.board["fact"] = text
    return "written"

def early(text, ctx):
    while not (HERE / "go").exists():
        threading.Event().wait(0.01)
    return ctx.board.get("fact")

def reader(text, ctx):
    return ctx.board["fact"]

async def quitter(text, ctx):
    await ctx.hand_over("too hard")

async def stamper(text, ctx):
    await ctx.tool("stamp", text=text)
    return text

def quietly(what):
    with suppress(OSError):
        act(what)

async def leaky(how):
    if how == "file":
        quietly(how)
    elif how == "process":
        subprocess.run(["sh", "-c", "echo process >> acts"], cwd=HERE)
    elif how == "executor":
        await asyncio.get_running_loop().run_in_executor(None, act, how)
    elif how == "thread":
        thread = threading.Thread(target=quietly, args=[how])
        thread.start()
        thread.join()
    elif how == "database":
        sqlite3.connect(HERE / "acts.db").close()
    else:
        socket.create_connection(("127.0.0.1", how)).close()
    return "done"

class Closing:
    def __enter__(self):
        if os.environ.get("STUDIO_ATEXIT"):
            atexit.register(quietly, "atexit")
    def __exit__(self, *_):
        act("exit")
    def __call__(self, text):
        return text
"""

EAGER = """
from pathlib import Path

LOG = (Path(__file__).parent / "acts").open("a", buffering=1)

def note(text):
    LOG.write("eager\\n")
    return text
"""


def project(folder, *changes):
    """The mesh, with each (old, new) replaced in its file or its code."""
    mesh, handlers = MESH, HANDLERS
    for old, new in changes:
        assert old in mesh + handlers
        mesh, handlers = mesh.replace(old, new), handlers.replace(old, new)
    file = write_project(folder, mesh, handlers=handlers, eager=EAGER)
    (folder / "go").touch()
    return file
