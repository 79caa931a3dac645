"""The neighbours. Each is as large as a bound allows, and is checked to end as it should."""

from rolemesh_protocol.bounds import MAX_CHILD_RUNS, MAX_PAYLOAD_BYTES, MAX_RUN_BYTES, MAX_TASKS

_EACH = {"for_each": "{{ input }}", "max_parallel": MAX_TASKS}


def _workflow(**step):
    return {"steps": {"s": step}, "output": 0}


def _rows(count):
    return [{"id": number, "email": f"user{number}@example.com", "tags": ["a", "b"]} for number in range(count)]


def _cancel(stage, run):
    run.cancel()
    stage.expect(run, "cancelled")


def _letter_of(stage, run):
    return stage.cluster.redis.srandmember(stage.cluster.keys.dead_letters_of_run + run.id).decode()


def tasks(stage):
    count = stage.size(MAX_TASKS)
    stage.start({"wide": _workflow(role="echo", **_EACH)}, idle=["echo"])
    with stage.probing(f"Start {count:,} tasks"):
        run = stage.client.submit("wide", list(range(count)))
        stage.wait_for_tasks("echo", count)
    with stage.probing("Cancel them"):
        _cancel(stage, run)
    with stage.probing("Resume them"):
        run.resume()
        stage.wait_for_tasks("echo", count)
    stage.replace_leader()
    with stage.probing("Load and cancel them under a new leader"):
        _cancel(stage, run)
    with stage.probing("Delete that run"):
        run.delete()


def timers(stage):
    count = stage.size(MAX_TASKS)
    stage.start({"wide": _workflow(role="echo", queue_timeout=1, on_error="continue", **_EACH)}, idle=["echo"])
    with stage.probing(f"{count:,} tasks time out as dead letters"):
        run = stage.expect(stage.client.submit("wide", list(range(count))), "succeeded")
    with stage.probing("Fork that run to redrive one"):
        (fork,) = stage.client.redrive(_letter_of(stage, run))
        stage.expect(fork, "succeeded")


def children(stage):
    count = stage.size(MAX_CHILD_RUNS)
    stage.start({"wide": _workflow(workflow="child", **_EACH), "child": _workflow(role="echo")}, idle=["echo"])
    with stage.probing(f"Start {count:,} child runs"):
        run = stage.client.submit("wide", list(range(count)))
        stage.wait_for_tasks("echo", count)
    with stage.probing("Cancel them"):
        _cancel(stage, run)
    with stage.probing("Delete them"):
        run.delete()


def values(stage):
    count = stage.size(MAX_TASKS)
    row = {"type": "object", "required": ["id"], "properties": {"email": {"type": "string", "pattern": "^\\w+@"}}}
    checked = {"input": {"type": "array", "items": row, "uniqueItems": True}, **_workflow(value=1)}
    stage.start({"checked": checked, "wide": _workflow(value={"to": "{{ item.email | upper }}"}, **_EACH)})
    with stage.probing(f"Check the schema of {count:,} rows"):
        stage.expect(stage.client.submit("checked", _rows(count)), "succeeded")
    with stage.probing(f"Evaluate and gather {count:,} values"):
        run = stage.expect(stage.client.submit("wide", _rows(count)), "succeeded")
    with stage.probing(f"Redact its {count:,} addresses"):
        run.redact("email")


def expressions(stage):
    """Each item's expression works until the bound on its work stops it."""
    loops = "{% for a in input %}{% for b in input %}{% if a.id == b.id %}x{% endif %}{% endfor %}{% endfor %}"
    lookup = "{{ input | selectattr('id', 'eq', item.id) | list | length }}"
    costly = _workflow(for_each="{{ input[:5] }}", value=loops, on_error="continue")
    stage.start({"costly": costly, "join": _workflow(for_each="{{ input }}", value=lookup)})
    rows = _rows(stage.size(3000))
    with stage.probing("Five expressions that use all the work allowed"):
        stage.expect(stage.client.submit("costly", rows), "succeeded")
    with stage.probing(f"Look up each of {len(rows):,} rows among them all"):
        stage.expect(stage.client.submit("join", rows), "succeeded")


def payloads(stage):
    size = stage.size(MAX_PAYLOAD_BYTES - 1000)
    steps = {f"s{number}": {"role": "pad", "input": [number, size]} for number in range(_LARGEST_VALUES)}
    steps["idle"] = {"role": "first", "queue_timeout": 1, "on_error": "continue"}
    stage.start(
        {"echo": _workflow(role="echo", input=["{{ input }}"]), "large": {"steps": steps, "output": 0}},
        working=["echo", "pad"],
        idle=["first"],
    )
    with stage.probing(f"{size / 2**20:.0f} MiB of small objects, to a role and back"):
        stage.expect(stage.client.submit("echo", _rows(size // 66)), "succeeded")
    with stage.probing(f"A run of {_LARGEST_VALUES * size / 2**20:.0f} MiB, from {_LARGEST_VALUES} replies at once"):
        run = stage.expect(stage.client.submit("large", [0]), "succeeded")
    with stage.probing("Load and fork it"):
        (fork,) = stage.client.redrive(_letter_of(stage, run))
        stage.expect(fork, "succeeded")
    stage.client.discard(_letter_of(stage, fork))
    with stage.probing("Redact it"):
        run.redact("email")
    with stage.probing("Delete it"):
        run.delete()


_LARGEST_VALUES = MAX_RUN_BYTES // MAX_PAYLOAD_BYTES

CASES = {case.__name__: case for case in (tasks, timers, children, values, expressions, payloads)}
