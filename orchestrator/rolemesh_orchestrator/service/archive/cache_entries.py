"""The cache entries that a run's tasks may have written or read."""

from collections.abc import Mapping

from rolemesh_protocol.cache_keys import entry_name
from rolemesh_protocol.runs.export import Export


def cache_keys(export: Export, revisions: Mapping[str, str]) -> set[str]:
    """Those that its tasks wrote, and those that they would find under each role's present revision."""
    definition = export.definition or {"roles": {}, "workflows": {}}
    steps = [step for workflow in definition["workflows"].values() for step in workflow["steps"].values()]
    if not any(step.get("cache") or step.get("on_error") == "cached" for step in steps):
        return set()
    thresholds = {None, *(policy.get("min_confidence") for policy in (*definition["roles"].values(), *steps))}
    keys = set()
    for run in export.runs.values():
        for node in run.nodes.values():
            if written := node.get("cache_key"):
                keys.add(written)
            if node.get("input") and (role := node.get("role", "")) in revisions:
                for threshold in thresholds:
                    given = run.head.cache_input(run.value(node["input"]), threshold)
                    # Release 0.1.0 kept a result under its request's digest alone.
                    keys |= {entry_name(role, revisions[role], key) for key in (*given.keys(), given.request)}
    return keys
