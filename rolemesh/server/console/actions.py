"""What the console's forms do. Each ends in a redirect to a page that shows the effect."""

from collections import defaultdict
from itertools import chain
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Form, Request, Response
from fastapi.responses import RedirectResponse

from rolemesh.client.asynchronous import UNCHANGED
from rolemesh.server.auth import Writer, writer
from rolemesh.server.console.pages import PageRoute, client_of
from rolemesh.server.console.wording import url
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.errors import Conflict
from rolemesh_protocol.messages.ids import root_of

router = APIRouter(route_class=PageRoute, dependencies=[Depends(writer)])

Text = Annotated[str, Form()]

_AT_ONCE = 500


def _show(page: str, **query: object) -> Response:
    return RedirectResponse(url(page, **query), 303)


@router.post("/run/cancel")
async def cancel(request: Request, id: Text) -> Response:
    await (await client_of(request).get(id)).cancel()
    return _show("/run", id=id)


@router.post("/run/resume")
async def resume(
    request: Request,
    id: Text,
    tokens: Annotated[int | None, Form()] = None,
    usd: Annotated[float | None, Form()] = None,
) -> Response:
    await (await client_of(request).get(id)).resume(tokens=tokens, usd=usd)
    return _show("/run", id=id)


@router.post("/approvals")
async def decide(
    request: Request,
    caller: Writer,
    id: Text,
    verdict: Annotated[Literal["approve", "reject", "answer"], Form()],
    note: Text = "",
    answer: Text = "",
    release: Annotated[bool, Form()] = False,
    run: Text = "",
) -> Response:
    """`run` is the run on whose page it was decided, if any."""
    client = client_of(request)
    if verdict == "approve":
        await client.approve(id, by=caller.by, note=note or None)
    elif verdict == "reject":
        await client.reject(id, by=caller.by, note=note or None, release=release)
    else:
        await client.answer(id, jsonvalue.loads(answer), by=caller.by, note=note or None, release=release)
    return _show("/run", id=run) if run else _show("/approvals", decided=id)


@router.post("/dead-letter")
async def settle_letter(
    request: Request, id: Text, action: Annotated[Literal["redrive", "discard"], Form()], input: Text = ""
) -> Response:
    client = client_of(request)
    if action == "discard":
        await client.discard(id)
        return _show("/dead-letters")
    corrected = jsonvalue.loads(input) if input.strip() else UNCHANGED
    if input.strip() and (letter := await client.dead_letter(id)).run_id:
        same = jsonvalue.fingerprint(corrected) == jsonvalue.fingerprint(letter.envelope.get("payload"))
        corrected = UNCHANGED if same else corrected  # A corrected task has a new journal, so it would write again.
    (run,) = await client.redrive(id, input=corrected)
    return _show("/run", id=run.id)


@router.post("/dead-letters")
async def settle_group(
    request: Request,
    action: Annotated[Literal["redrive", "discard"], Form()],
    code: Text,
    since: Annotated[float, Form()],
    until: Annotated[float, Form()],
    role: Text = "",
) -> Response:
    """Only the letters that the page counted: one that has come since has not been seen."""
    client = client_of(request)
    by_run: defaultdict[str, list[str]] = defaultdict(list)
    async for letter in client.dead_letters(role=role if role and role.isprintable() else None, code=code):
        if since <= letter.at <= until and (letter.role or "") == role and (letter.run_id or action == "discard"):
            by_run[root_of(letter.run_id or letter.id)].append(letter.id)
    if action == "discard":
        letters = list(chain(*by_run.values()))
        for start in range(0, len(letters), _AT_ONCE):
            await client.discard(*letters[start : start + _AT_ONCE])
        return _show("/dead-letters")
    refused = []
    for own in reversed(by_run.values()):
        try:
            await client.redrive(*own)
        except Conflict as conflict:
            refused.append(conflict)
    if refused:
        raise Conflict(f"{len(by_run) - len(refused):,} of {len(by_run):,} runs were redriven. {refused[0]}")
    return _show("/dead-letters")
