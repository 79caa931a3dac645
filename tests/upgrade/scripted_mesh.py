"""The mesh of the upgrade test, with a scripted model. Both the released code and today's code run it."""

import re
import shutil
import uuid
from contextlib import contextmanager
from pathlib import Path

from tests.support.cluster import Cluster
from tests.support.provider import Provider, answer, call, calls, error, text

HERE = Path(__file__).parent
STORED = HERE / "stored"


class Model:
    """Follows a request such as `Order A1: refund payer+refund+notify.` with one tool call for each word.

    `payer+refund+notify` delegates `refund notify` to the payer. The word `outage` makes no call: the request after
    the calls gets status 500 while the file `broken` exists. The word `costly` makes each reply bill many tokens.
    Like a real model, it never words two replies alike, so a conversation that starts again cannot match its journal.
    """

    def __init__(self, folder):
        self._folder = folder

    def __call__(self, request):
        system, message = (part["content"] for part in request.messages[:2])
        if "summary of a conversation" in system:
            orders = " ".join(dict.fromkeys(re.findall(r"\b[A-Z]\d\b", message)))
            self._record(orders.split()[-1], "summary")
            return f"The story so far covers {orders}"
        role = re.search(r"You are the (\w+)", system)[1]
        order, words = re.search(r"Order (\w+): ([\w+ ]*)\.", message).groups()
        actions = [word for word in words.split() if word not in ("outage", "costly")]
        if request.turn == len(actions) and "outage" in words.split() and (self._folder / "broken").exists():
            return error(500)
        self._record(order, f"{role}:{request.turn + 1}")
        usage = (10, 60_000) if "costly" in words.split() else "counted"
        if request.turn < len(actions):
            return calls(_tool_call(order, actions[request.turn]), usage=usage)
        return answer({"order": order, "paid": True}) if role == "payer" else text(f"{order} is done")

    def _record(self, order, what):
        with (self._folder / "calls.txt").open("a") as file:
            print(order, what, file=file)


def _tool_call(order, action):
    name, *delegated = action.split("+")
    wording = f"Wording {uuid.uuid4().hex[:6]}"
    if name == "payer":
        return call(name, {"input": f"Order {order}: {' '.join(delegated)}. {wording}"})
    if name == "remember":
        return call(name, {"text": "The customer wants every order in a paper bag."})
    return call(name, {"order": order, "memo": wording})


@contextmanager
def scripted_mesh(folder):
    """A copy of the project in `folder`, with an empty store and no process yet."""
    shutil.copytree(HERE / "project", folder, dirs_exist_ok=True)
    with Provider(Model(folder)) as provider:
        env = {"MODEL_URL": provider.url, "ARCHIVE_URL": str(folder / "archive")}
        with Cluster(folder / "mesh.yaml", env=env) as cluster:
            cluster.provider = provider
            yield cluster
