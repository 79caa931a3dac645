"""Defines the measured workflows for Rolemesh. Each returns its input."""

from itertools import cycle

HOPS = 10


def _output(step):
    return f"{{{{ steps.{step}.output }}}}"


DIAMOND = {
    "steps": {
        "a": {"role": "a"},
        **{name: {"role": name, "input": _output("a")} for name in "bcd"},
        "e": {"role": "e", "input": [_output(name) for name in "bcd"]},
    },
    "output": _output("e"),
}
FANOUT = {"steps": {"each": {"role": "a", "for_each": "{{ input }}"}}, "output": _output("each")}


def chain_of(length, roles):
    steps = {
        f"s{at}": {"role": role, "input": _output(f"s{at - 1}") if at else "{{ input }}"}
        for at, role in zip(range(length), cycle(roles))
    }
    return {"steps": steps, "output": _output(f"s{length - 1}")}


def mesh_of(roles, **workflows):
    handlers = {role: "handlers:first" if role == "e" else "handlers:echo" for role in roles}
    return {"roles": {role: {"handler": handlers[role], "concurrency": 500} for role in roles}, "workflows": workflows}
