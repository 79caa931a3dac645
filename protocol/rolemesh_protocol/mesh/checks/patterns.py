"""These checks cover the steps that name several roles: a list of roles, a vote or a plan."""

import re
from collections.abc import Iterator

from rolemesh_protocol.key_paths import KeyPath, Mistake, format_path
from rolemesh_protocol.mesh.checks.common import check_names
from rolemesh_protocol.mesh.checks.expressions import ExpressionScope, check_template
from rolemesh_protocol.mesh.checks.roles import check_output_field
from rolemesh_protocol.mesh.model import Mesh, Step, Vote
from rolemesh_protocol.wording import choose


def check_patterns(mesh: Mesh, step: Step, path: KeyPath) -> Iterator[Mistake]:
    # Each list is passed as its own known names, so only repeats are reported. The workflow checks find unknown roles.
    yield from check_names("role", step.roles, step.roles, (*path, "role"))
    if step.plan:
        yield from check_names("role", step.plan.allow, step.plan.allow, (*path, "plan", "allow"))
    if step.vote:
        yield from _check_vote(mesh, step.vote, (*path, "vote"))


def _check_vote(mesh: Mesh, vote: Vote, path: KeyPath) -> Iterator[Mistake]:
    voters = dict.fromkeys(vote.roles)
    if vote.quorum and vote.quorum > len(vote.roles):
        at = (*path, "quorum")
        problem = f"{format_path(at)} is {vote.quorum}, but there are only {len(vote.roles)} voters"
        yield Mistake(at, problem, "Lower it, or add voters")
    for role in vote.weights:
        if role not in voters:
            problem = f"{format_path(path)} has a weight for {role!r}, which does not vote"
            yield Mistake((*path, "weights", role), problem, choose(role, voters))
    if vote.by == "confidence":
        for role in voters:
            yield from check_output_field(mesh, role, "confidence", (*path, "by"))
    at = (*path, "key")
    if vote.key and "{{" in vote.key:
        yield from check_template(vote.key, at, ExpressionScope(("output",)))
    elif vote.key is not None and not re.fullmatch(r"[\w-]+(\.[\w-]+)*", vote.key):
        fix = 'Write it like verdict.label, or like "{{ output.labels[0] }}"'
        yield Mistake(at, f"{format_path(at)} is neither a dotted path nor an expression", fix)
