"""Random meshes, and a plain recursive interpreter that says what they should give."""

import hashlib
import json


class Fails(Exception):
    pass


def work(role, value):
    """What a healthy role answers."""
    return hashlib.sha256(json.dumps([role, value], sort_keys=True).encode()).hexdigest()[:6]


def is_broken(role, value, share):
    return role != "undoer" and int(work("broken " + role, value), 16) % 100 < share


def random_mesh(rng):
    workflows = {}
    for name in ("leaf", "middle", "main"):
        steps = {}
        for number in range(rng.randint(1, 7 if name == "main" else 3)):
            steps[f"s{number}"] = _random_step(rng, f"{name}.s{number}", list(steps), list(workflows))
        workflows[name] = {"steps": steps}
    roles = {role: {"handler": "x:y", "retries": 2} for role in ("a", "b", "spare", "undoer")}
    return {"name": "random", "roles": roles, "workflows": workflows}


def _random_step(rng, name, earlier, workflows):
    needs = rng.sample(earlier, rng.randint(0, min(3, len(earlier))))
    given = {"at": name, "input": "{{ input }}"} | {
        need: f"{{{{ steps.{need}.output | default('skipped') }}}}" for need in needs
    }
    step = {"run_if": rng.choice(["all_succeeded", "any_succeeded", "always"])} if needs else {}
    if rng.random() < 0.15:
        step["when"] = "{{ false }}"
    if rng.random() < 0.35:
        step |= {"for_each": list(range(rng.choice([0, 1, 2, 5]))), "max_parallel": rng.choice([1, 2, 10])}
        step |= {"batch_size": 2} if rng.random() < 0.2 else {}
        given["item"] = "{{ item }}"
    kind = rng.choices(["role", "value", "workflow"], [6, 1, 2 if workflows else 0])[0]
    if kind == "value":
        return step | {"value": given}
    step |= {kind: rng.choice(workflows if kind == "workflow" else ["a", "b"]), "input": given}
    step["on_error"] = rng.choice(["fail", "fail", "continue", {"use": "instead"}, {"role": "spare"}])
    if "for_each" in step and step["on_error"] != "fail" and rng.random() < 0.3:
        step["max_failures"] = 1
    if rng.random() < 0.3:
        step["undo"] = {"role": "undoer", "input": given}
    return step


def interpret(mesh, workflow, value, share):
    """The workflow's output when this share of tasks is broken for good. Raises Fails."""
    steps, outputs = mesh["workflows"][workflow]["steps"], {}
    needed = set()
    for name, step in steps.items():
        given = step.get("input", step.get("value"))
        needs = given.keys() & steps.keys()
        needed |= needs
        ran = [need in outputs for need in needs]
        rule = {"all_succeeded": all(ran), "any_succeeded": any(ran)}.get(step.get("run_if"), True)
        if "when" in step or not rule:
            continue
        given = {"at": given["at"], "input": value} | {need: outputs.get(need, "skipped") for need in needs}
        if "for_each" not in step:
            outputs[name] = _once(mesh, step, given, share)[0]
            continue
        items = step["for_each"]
        if "batch_size" in step:
            items = [items[start : start + 2] for start in range(0, len(items), 2)]
        results = [_once(mesh, step, given | {"item": item}, share) for item in items]
        if sum(handled for _, handled in results) > step.get("max_failures", len(results)):
            raise Fails
        outputs[name] = [output for output, _ in results]
    return {name: outputs.get(name) for name in steps if name not in needed}


def _once(mesh, step, given, share):
    def ask(role):
        if is_broken(role, given, share):
            raise Fails
        return work(role, given)

    if "value" in step:
        return given, False
    try:
        return ask(step["role"]) if "role" in step else interpret(mesh, step["workflow"], given, share), False
    except Fails:
        if step["on_error"] == "fail":
            raise
    if step["on_error"] == "continue":
        return None, True
    return step["on_error"].get("use") or ask("spare"), True
