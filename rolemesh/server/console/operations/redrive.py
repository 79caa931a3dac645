"""These routes redrive or discard dead letters in three pages: a review, the action, and what came of it.

The review's form names each letter with its time, and the writes that it listed. The action covers nothing else.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Annotated, Literal, TypeVar
from urllib.parse import quote

from fastapi import APIRouter, Form, Query, Request, Response
from pydantic import TypeAdapter, ValidationError

from rolemesh.client.asynchronous import AsyncClient
from rolemesh.client.reruns.confirmation import with_confirmation
from rolemesh.client.reruns.redrive import concurrent_groups, group_by_run, letter_thread
from rolemesh.client.reruns.writes import WouldRepeatWrites
from rolemesh.server.auth import client_of
from rolemesh.server.console.operations.causes import group_by_cause
from rolemesh.server.console.operations.dead_letters import read_letters
from rolemesh.server.console.rendering import PageRoute, Text, redirect, render_page
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.errors import Conflict, InvalidInput, NotFound, RolemeshError
from rolemesh_protocol.runs.records import DeadLetter
from rolemesh_protocol.wording import count

T = TypeVar("T")
R = TypeVar("R")

_RUNS_FOLLOWED = 50
_ADDRESS_CHARS = 4000
"""The page of outcomes has its runs' ids in its address, and proxies refuse a long one."""
_GONE = "already redriven or discarded"

Action = Annotated[Literal["redrive", "discard"], Form()]

router = APIRouter(route_class=PageRoute)


@dataclass
class Reviewed:
    """The dead letters of one run, as the person saw them."""

    times: dict[str, float]
    """The time of each letter, by its id. A task that fails again gets the same id with a later time."""
    writes: list[str] = field(default_factory=list)
    """The digests of the writes that the review listed."""
    thread: str | None = None
    """The digest of the run's thread, if it has one."""


_REVIEWED = TypeAdapter(list[Reviewed])


@dataclass
class RunPlan:
    """What a redrive would do with the dead letters of one run."""

    run_id: str
    letters: list[DeadLetter]
    forks: bool = False
    writes: list[str] = field(default_factory=list)
    refusal: str = ""

    @property
    def reviewed(self) -> Reviewed:
        thread = letter_thread(self.letters[0])
        digests = list(map(jsonvalue.fingerprint, self.writes))
        return Reviewed({each.id: each.at for each in self.letters}, digests, thread and jsonvalue.fingerprint(thread))


async def _for_each(
    runs: Iterable[T], work: Callable[[T], Awaitable[R]], thread_of: Callable[[T], str | None] = lambda _: None
) -> list[R]:
    """Work on several runs at once, since each mostly waits for the store or the leader."""
    return [done for group in concurrent_groups(runs, thread_of) for done in await asyncio.gather(*map(work, group))]


async def _still_open(client: AsyncClient, letter_ids: list[str]) -> list[DeadLetter]:
    letters = []
    for letter_id in dict.fromkeys(letter_ids):
        with suppress(NotFound):
            letters.append(await client.dead_letter(letter_id))
    return letters


async def _preview(client: AsyncClient, plan: RunPlan) -> None:
    try:
        previews = await client.preview_redrive(*(letter.id for letter in plan.letters))
    except (Conflict, InvalidInput, NotFound) as refusal:
        plan.refusal = str(refusal)
    else:
        plan.forks = any(preview.forks for preview in previews)
        plan.writes = [write for preview in previews for write in preview.writes]


@router.post("/dead-letters/review")
async def review(
    request: Request,
    action: Action,
    id: Annotated[list[str], Form(default_factory=list)],
    cause: Text = "",
    role: Text = "",
    code: Text = "",
    cursor: Text = "",
) -> Response:
    """Show what the action would do with these letters, or with all those of a cause. This changes nothing."""
    client = client_of(request)
    if cause:
        causes = group_by_cause((await read_letters(request, role, code, cursor)).items)
        letters = [letter for each in causes if each.id == cause for letter in each.letters]
    else:
        letters = await _still_open(client, id)
    if not letters:
        notice = f"Those dead letters were {_GONE}." if cause or id else "Select some dead letters first."
        return redirect("/dead-letters", notice=notice, role=role, code=code)
    by_id = {letter.id: letter for letter in letters}
    plans = [RunPlan(run, [by_id[each] for each in own]) for run, own in reversed(group_by_run(letters).items())]
    if action == "redrive":
        await _for_each(plans, partial(_preview, client))
    return await render_page(
        request,
        f"operations/review_{action}",
        plans=plans,
        causes=group_by_cause(letters),
        gone=len(set(id) - by_id.keys()),
        timeouts=sorted({each.envelope.get("timeout") or 0 for each in letters if each.run_id} - {0}),
        reviewed=json.dumps([vars(plan.reviewed) for plan in plans if not plan.refusal]),
    )


async def _unchanged(client: AsyncClient, seen: Reviewed) -> list[str]:
    """Leave out the letters that someone else has dealt with, even if their tasks have failed again since."""
    return [each.id for each in await _still_open(client, list(seen.times)) if each.at == seen.times[each.id]]


@router.post("/dead-letters")
async def act(request: Request, action: Action, reviewed: Text) -> Response:
    try:
        runs = _REVIEWED.validate_json(reviewed)
    except ValidationError:
        raise InvalidInput("this form does not come from a review. Choose the dead letters again") from None
    return await (_redrive if action == "redrive" else _discard)(client_of(request), runs)


async def _discard(client: AsyncClient, runs: list[Reviewed]) -> Response:
    letter_ids = [each for own in await _for_each(runs, partial(_unchanged, client)) for each in own]
    await client.discard(*letter_ids)
    notice = f"Discarded {count(len(letter_ids), 'dead letter')}."
    if gone := sum(len(seen.times) for seen in runs) - len(letter_ids):
        notice += f" Skipped {gone:,}: {_GONE}."
    return redirect("/dead-letters", notice=notice)


async def _redrive(client: AsyncClient, runs: list[Reviewed]) -> Response:
    started: list[str] = []
    refusals: list[str] = []

    async def redrive(seen: Reviewed) -> None:
        try:
            started.extend(await _redrive_run(client, seen))
        except WouldRepeatWrites:
            refusals.append("the writes that it would repeat have changed since you saw them")
        except RolemeshError as refusal:  # The page must still tell of the runs that were redriven.
            refusals.append(str(refusal))

    await _for_each(runs, redrive, lambda seen: seen.thread)
    notice = f"Redrove {count(len(started), 'run')}."
    if refusals:
        notice += f" Skipped {len(refusals):,}: {'; '.join(dict.fromkeys(refusals))}."
    if not started:
        return redirect("/dead-letters", notice=notice)
    lengths = accumulate(len(quote(run_id, safe="")) for run_id in started[:_RUNS_FOLLOWED])
    followed = [run_id for run_id, length in zip(started, lengths, strict=False) if length <= _ADDRESS_CHARS]
    return redirect("/dead-letters/redriven", notice=notice, run=followed, more=len(started) - len(followed))


async def _redrive_run(client: AsyncClient, seen: Reviewed) -> list[str]:
    if not (letter_ids := await _unchanged(client, seen)):
        raise Conflict(_GONE)

    def were_listed(writes: list[str]) -> bool:
        return set(seen.writes).issuperset(map(jsonvalue.fingerprint, writes))

    return [run.id for run in await with_confirmation(partial(client.redrive, *letter_ids), were_listed)]


@router.get("/dead-letters/redriven")
async def show_outcomes(
    request: Request, run: Annotated[list[str], Query(default_factory=list, max_length=_RUNS_FOLLOWED)], more: int = 0
) -> Response:
    """Follow the runs that a redrive has continued."""
    runs = []
    for run_id in run:
        with suppress(NotFound):
            runs.append(await (await client_of(request).get(run_id)).info())
    return await render_page(request, "operations/redriven", runs=runs, more=more)
