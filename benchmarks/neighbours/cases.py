"""Defines the noisy neighbours. Each is as large as a bound allows, and is checked to end with the right status."""

from rolemesh_protocol.bounds import MAX_CHILD_RUNS, MAX_PAYLOAD_BYTES, MAX_RUN_BYTES, MAX_TASKS

_EACH = {"for_each": "{{ input }}", "max_parallel": MAX_TASKS}


def _workflow(**step):
    return {"steps": {"s": step}, "output": 0}


def _rows(count):
    return [{"id": number, "email": f"user{number}@example.com", "tags": ["a", "b"]} for number in range(count)]


def _cancel(mesh, run):
    run.cancel()
    mesh.expect(run, "cancelled")


def _dead_letter_of(mesh, run):
    return mesh.cluster.redis.srandmember(mesh.cluster.keys.dead_letters_of_run + run.id).decode()


def tasks(mesh):
    count = mesh.size(MAX_TASKS)
    mesh.start({"wide": _workflow(role="echo", **_EACH)}, idle=["echo"])
    with mesh.probing(f"Start {count:,} tasks"):
        run = mesh.client.submit("wide", list(range(count)))
        mesh.wait_for_tasks("echo", count)
    with mesh.probing("Cancel them"):
        _cancel(mesh, run)
    with mesh.probing("Resume them"):
        run.resume()
        mesh.wait_for_tasks("echo", count)
    mesh.replace_leader()
    with mesh.probing("Load and cancel them under a new leader"):
        _cancel(mesh, run)
    with mesh.probing("Delete that run"):
        run.delete()


def timers(mesh):
    count = mesh.size(MAX_TASKS)
    mesh.start({"wide": _workflow(role="echo", queue_timeout=1, on_error="continue", **_EACH)}, idle=["echo"])
    with mesh.probing(f"{count:,} tasks time out as dead letters"):
        run = mesh.expect(mesh.client.submit("wide", list(range(count))), "succeeded")
    with mesh.probing("Fork that run to redrive one"):
        (fork,) = mesh.client.redrive(_dead_letter_of(mesh, run))
        mesh.expect(fork, "succeeded")


def children(mesh):
    count = mesh.size(MAX_CHILD_RUNS)
    mesh.start({"wide": _workflow(workflow="child", **_EACH), "child": _workflow(role="echo")}, idle=["echo"])
    with mesh.probing(f"Start {count:,} child runs"):
        run = mesh.client.submit("wide", list(range(count)))
        mesh.wait_for_tasks("echo", count)
    with mesh.probing("Cancel them"):
        _cancel(mesh, run)
    with mesh.probing("Delete them"):
        run.delete()


def values(mesh):
    count = mesh.size(MAX_TASKS)
    row = {"type": "object", "required": ["id"], "properties": {"email": {"type": "string", "pattern": "^\\w+@"}}}
    checked = {"input": {"type": "array", "items": row, "uniqueItems": True}, **_workflow(value=1)}
    mesh.start({"checked": checked, "wide": _workflow(value={"to": "{{ item.email | upper }}"}, **_EACH)})
    with mesh.probing(f"Check the schema of {count:,} rows"):
        mesh.expect(mesh.client.submit("checked", _rows(count)), "succeeded")
    with mesh.probing(f"Evaluate and gather {count:,} values"):
        run = mesh.expect(mesh.client.submit("wide", _rows(count)), "succeeded")
    with mesh.probing(f"Redact its {count:,} addresses"):
        run.redact("email")


def expressions(mesh):
    """Each item's expression works until the bound on its work stops it."""
    loops = "{% for a in input %}{% for b in input %}{% if a.id == b.id %}x{% endif %}{% endfor %}{% endfor %}"
    lookup = "{{ input | selectattr('id', 'eq', item.id) | list | length }}"
    costly = _workflow(for_each="{{ input[:5] }}", value=loops, on_error="continue")
    mesh.start({"costly": costly, "join": _workflow(for_each="{{ input }}", value=lookup)})
    rows = _rows(mesh.size(3000))
    with mesh.probing("Five expressions that use all the work allowed"):
        mesh.expect(mesh.client.submit("costly", rows), "succeeded")
    with mesh.probing(f"Look up each of {len(rows):,} rows among them all"):
        mesh.expect(mesh.client.submit("join", rows), "succeeded")


def payloads(mesh):
    size = mesh.size(MAX_PAYLOAD_BYTES - 1000)
    steps = {f"s{number}": {"role": "pad", "input": [number, size]} for number in range(_LARGEST_VALUES)}
    steps["idle"] = {"role": "first", "queue_timeout": 1, "on_error": "continue"}
    mesh.start(
        {"echo": _workflow(role="echo", input=["{{ input }}"]), "large": {"steps": steps, "output": 0}},
        working=["echo", "pad"],
        idle=["first"],
    )
    with mesh.probing(f"{size / 2**20:.0f} MiB of small objects, to a role and back"):
        mesh.expect(mesh.client.submit("echo", _rows(size // 66)), "succeeded")
    with mesh.probing(f"A run of {_LARGEST_VALUES * size / 2**20:.0f} MiB, from {_LARGEST_VALUES} replies at once"):
        run = mesh.expect(mesh.client.submit("large", [0]), "succeeded")
    with mesh.probing("Load and fork it"):
        (fork,) = mesh.client.redrive(_dead_letter_of(mesh, run))
        mesh.expect(fork, "succeeded")
    mesh.client.discard(_dead_letter_of(mesh, fork))
    with mesh.probing("Redact it"):
        run.redact("email")
    with mesh.probing("Delete it"):
        run.delete()


_LARGEST_VALUES = MAX_RUN_BYTES // MAX_PAYLOAD_BYTES

CASES = {case.__name__: case for case in (tasks, timers, children, values, expressions, payloads)}
