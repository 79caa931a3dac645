"""This module finds a run's entries in the result cache, so that they are deleted when the run is erased."""

from collections.abc import Mapping

from rolemesh_protocol.cache_keys import entry_name
from rolemesh_protocol.runs.export import Export


def cache_entries_of(export: Export, code_versions: Mapping[str, str]) -> set[str]:
    """Name the entries that the run's tasks wrote, and those that they would find under today's code versions."""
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
            if node.get("input") and (role := node.get("role", "")) in code_versions:
                for threshold in thresholds:
                    given = run.head.cache_input(run.value(node["input"]), threshold)
                    # Release 0.1.0 kept a result under its request's digest alone.
                    keys |= {entry_name(role, code_versions[role], key) for key in (*given.keys(), given.request)}
    return keys
