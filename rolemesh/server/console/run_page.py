"""The page of one run."""

import time
from functools import lru_cache
from typing import Annotated

from fastapi import Query, Request, Response

from rolemesh.client.inspection.attempts import read_detail, read_histories
from rolemesh.client.inspection.tree import PAGE, Branch, NodeRef, read_tree
from rolemesh.server.console import graph_layout as drawing
from rolemesh.server.console import rendering as pages
from rolemesh.server.console.formatting import url
from rolemesh_protocol.errors import NotFound
from rolemesh_protocol.mesh.definition import Definition
from rolemesh_protocol.redaction.exports import is_redacted

_ITEMS = 8
_CALLS = 40

Page = Annotated[int, Query(ge=1, le=10**6)]

_decode = lru_cache(maxsize=16)(Definition.decode)


async def show_run(
    request: Request,
    id: str,
    step: str = "",
    of: str = "",
    under: str = "",
    only: str = "",
    page: Page = 1,
    calls: Page = 1,
    whole: bool = False,
) -> Response:
    """`step` selects a path of the run, or `of` one of its child runs. `under`, `only` and `page` zoom the tree."""
    client = pages.client_of(request)
    desk, run = client._desk, await client.get(id)
    head = await client._head(id)
    chosen = NodeRef(of or id, step) if step else None
    tree = await read_tree(run, items=_ITEMS, under=under, page=page, only=only, keep=chosen)
    ways = {way[-1].place: way for way in tree.walk() if way[-1].place.path}
    named = (way[-1] for way in ways.values() if chosen in (way[-1].place, (way[-1].place.run, way[-1].step.path)))
    cause = tree.cause() if head.error else None
    asking = [way[-1] for way in ways.values() if way[-1].step.kind == "decision" and way[-1].status == "waiting"]
    selected = next(named, None) if chosen else cause
    if chosen and not selected:
        raise NotFound(f"run {chosen.run} has not reached a step {step}")

    stored = await desk.definition(head.definition) if head.definition else None
    definition, now = _decode(stored) if stored else None, time.time()
    traces = await read_histories(desk, [way[-1] for way in ways.values()], definition, now)
    drawings = []
    for branch in () if under else ways[selected.place] if selected else (tree,):
        (inner,) = [None] if branch.inside.path else await desk.heads([branch.inside.run])
        workflow = definition.workflows.get(inner.workflow) if definition and inner else None
        if workflow or any(child.step.kind != "decision" or branch.step.kind != "task" for child in branch.children):
            drawings.append(drawing.draw(branch, workflow))

    def link(branch: Branch | None = None, **more: object) -> str:
        other, path = branch.place if branch else (id, "")
        view = {"under": under, "only": only, "page": page if page > 1 else None}
        return url("/run", **{"id": id, "of": other if other != id else None, "step": path, **view, **more})

    spans = [span for trace in traces.values() for span in trace.spans]
    start = min([span.start for span in spans] + ([] if under else [head.submitted_at]), default=now)
    given, output = await desk.values([(id, head.input), (id, head.output)])
    return await pages.page(
        request,
        "run",
        head=head,
        redacted=is_redacted(head),
        given=given,
        output=output,
        tree=tree,
        ways=ways,
        traces=traces,
        drawings=drawings,
        box=(drawing.WIDTH, drawing.HEIGHT),
        cause=cause,
        asking=asking,
        selected=selected,
        detail=await read_detail(desk, selected, traces[selected.place]) if selected else None,
        start=start,
        length=max(max((span.end for span in spans), default=start) - start, 0.001),
        now=now,
        link=link,
        zoom={"under": under, "only": only, "page": page, "size": PAGE},
        calls=range((calls - 1) * _CALLS, calls * _CALLS),
        calls_page=calls,
        whole=whole,
    )
