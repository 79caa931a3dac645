"""The cache entries that a run's tasks may have written or read."""

from collections.abc import Mapping

from rolemesh_protocol import jsonvalue
from rolemesh_protocol.messages.export import Export


def cache_keys(export: Export, revisions: Mapping[str, str]) -> set[str]:
    """Under each role's present revision, as a run records none. Mirrors Task.cache_input."""
    definition = export.definition or {"roles": {}, "workflows": {}}
    steps = [step for workflow in definition["workflows"].values() for step in workflow["steps"].values()]
    if not any(step.get("cache") or step.get("on_error") == "cached" for step in steps):
        return set()
    thresholds = {None, *(policy.get("min_confidence") for policy in (*definition["roles"].values(), *steps))}
    keys = set()
    for run in export.runs.values():
        for node in run.nodes.values():
            if node.get("input") and (role := node.get("role", "")) in revisions:
                inputs = ([run.value(node["input"]), threshold, run.head.pinned] for threshold in thresholds)
                keys |= {f"{role}:{revisions[role]}:{jsonvalue.fingerprint(each)}" for each in inputs}
    return keys
