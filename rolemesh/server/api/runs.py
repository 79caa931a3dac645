"""These routes submit, read, signal, cancel and resume runs."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Annotated, Any
from urllib.parse import quote

from fastapi import Depends, Header, Query, Request, Response
from pydantic import Field

from rolemesh.client.inspection.tree import TreeQuery
from rolemesh.client.paging import Page
from rolemesh.client.run import AsyncRun
from rolemesh.client.views import RunInfo, RunWait, Steps
from rolemesh.server.api.common import Body, Client, Cursor, Filter, Limit, MayRepeat, Segment, api_router
from rolemesh.server.auth import CurrentCaller
from rolemesh.server.callers import Caller
from rolemesh.server.responses import ExactJSONResponse
from rolemesh.server.tenant_client import MAX_PRIORITY, check_priority
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.errors import InvalidInput
from rolemesh_protocol.runs.calls import JournalEntry
from rolemesh_protocol.runs.export import Export
from rolemesh_protocol.runs.records import RunStatus

router = api_router()

_ANY_JSON_BODY: dict[str, Any] = {"requestBody": {"content": {"application/json": {"schema": {}}}}}


class SubmissionOptions(Body):
    """The fields that all runs of one request share."""

    workflow: str
    priority: int = Field(5, ge=0, le=9)
    tenant: str | None = None
    thread: str | None = None
    start_at: str | None = None
    """A time in ISO 8601 with its zone, or a duration from now, such as `2h`."""
    pinned: list[str] = Field(default_factory=list)
    metadata: Any = Field(None, json_schema_extra={"type": ["object", "null"]})


class Submission(SubmissionOptions):
    """The body that submits a run."""

    input: Any = None
    id: str | None = None
    """The same id gives the same run. With another workflow or input, it is a conflict."""


class Fork(MayRepeat):
    """The body that forks a run. A field that is left out keeps the original's value."""

    step: str
    id: str | None = None
    input: Any = None
    step_input: Any = None
    current: bool = False
    priority: int | None = Field(None, ge=0, le=9)


class Resumption(MayRepeat):
    """The body that resumes a run, optionally with a new budget."""

    tokens: int | None = Field(None, gt=0, lt=10**12)
    usd: float | None = Field(None, gt=0, lt=10**12)


@dataclass(frozen=True)
class RunWithWaits(RunInfo):
    """A run, with what it is waiting for."""

    waits: Sequence[RunWait] = ()


async def _run(
    client: Client,
    id: Segment,
    tenant: Annotated[Filter, Query(description="Find only this tenant's run, also by the id that it chose.")] = None,
) -> AsyncRun:
    return await client.get(id, tenant=tenant)


async def _info_for(caller: Caller, run: AsyncRun) -> RunInfo:
    """A key that may not read learns no output or error by submitting or cancelling a run that has ended."""
    info = await run.info()
    return info if caller.may("read") else replace(info, output=None, error=None, warnings=())


Run = Annotated[AsyncRun, Depends(_run)]
StepPath = Annotated[str, Query(description="A path from the run's list of steps.")]


@router.post("/runs", status_code=202, response_model=RunInfo)
async def submit_run(
    client: Client,
    caller: CurrentCaller,
    body: Submission,
    idempotency_key: Annotated[str | None, Header(description="Becomes the run's id.")] = None,
    traceparent: Annotated[str | None, Header()] = None,
) -> Response:
    """Once this answers, the run is stored."""
    if None not in (body.id, idempotency_key) and body.id != idempotency_key:
        raise InvalidInput("Idempotency-Key becomes the run's id, so it cannot differ from `id`")
    options: dict[str, Any] = dict(body) | {"id": idempotency_key if body.id is None else body.id}
    run = await client.submit(**options, traceparent=traceparent)
    return ExactJSONResponse(await _info_for(caller, run), 202, {"Location": f"/v1/runs/{quote(run.id, safe='')}"})


@router.get("/runs", response_model=Page[RunInfo])
async def list_runs(
    client: Client,
    status: RunStatus | None = None,
    workflow: Filter = None,
    tenant: Filter = None,
    thread: Filter = None,
    search: Annotated[Filter, Query(description="Text in a run's input, output, metadata or id.")] = None,
    metadata: Annotated[Filter, Query(description="A JSON object of fields that the metadata must have.")] = None,
    since: Annotated[Filter, Query(description="A time in ISO 8601, or an age such as 24h.")] = None,
    until: Filter = None,
    children: Annotated[bool | None, Query(description="List child runs too. By default, only a search does.")] = None,
    limit: Limit = 50,
    cursor: Cursor = None,
) -> Response:
    """List runs, newest first and without outputs. Go on until `next` is null, even past an empty page."""
    page = await client.pages.runs(
        status=status,
        workflow=workflow,
        tenant=tenant,
        thread=thread,
        search=search,
        metadata=None if metadata is None else jsonvalue.loads(metadata),
        since=since,
        until=until,
        children=children,
        limit=limit,
        cursor=cursor,
    )
    return ExactJSONResponse(page)


@router.get("/runs/{id}", response_model=RunWithWaits)
async def get_run(run: Run, wait: Annotated[float, Query(ge=0, le=60)] = 0, waits: bool = True) -> Response:
    """With `wait`, the answer is held until the run ends or that many seconds have passed."""
    if wait:
        with suppress(TimeoutError):
            return ExactJSONResponse(RunWithWaits(**vars(await run.wait(wait))))
    info = await run.info()
    return ExactJSONResponse(
        RunWithWaits(**vars(info), waits=await run.waits() if waits and not info.status.ended else ())
    )


@router.get("/runs/{id}/status", response_model=RunStatus)
async def get_status(run: Run) -> Response:
    return ExactJSONResponse(await run.status())


@router.get("/runs/{id}/waits", response_model=list[RunWait])
async def list_waits(run: Run) -> Response:
    return ExactJSONResponse(await run.waits())


@router.get("/runs/{id}/tree", response_model=dict[str, Any])
async def get_tree(client: Client, run: Run, items: Annotated[int, Query(ge=0, le=1000)] = 10) -> Response:
    """The tree that `rolemesh runs show` draws. Its fields may change in any release, so programs use `/steps`."""
    return ExactJSONResponse(await client.inspector.tree(run.id, TreeQuery(items=items)))


@router.get("/runs/{id}/input", response_model=Any)
async def get_input(run: Run) -> Response:
    return ExactJSONResponse(await run.input())


@router.get("/runs/{id}/steps", response_model=Steps)
async def list_steps(
    run: Run, offset: Annotated[int, Query(ge=0)] = 0, limit: Limit = 200, all: bool = False
) -> Response:
    """List the steps in the order in which they began, each followed by the nodes inside it. `all` lifts the limit."""
    steps = await run.steps()
    return ExactJSONResponse(Steps(steps[offset : None if all else offset + limit], len(steps)))


@router.get("/runs/{id}/output", response_model=Any)
async def get_step_output(run: Run, path: StepPath) -> Response:
    return ExactJSONResponse(await run.output_of(path))


@router.get("/runs/{id}/journal", response_model=list[JournalEntry])
async def get_journal(run: Run, path: StepPath) -> Response:
    """A task's model calls, tool calls, delegations and questions, over all its attempts."""
    return ExactJSONResponse(await run.journal(path))


@router.get("/runs/{id}/export", response_model=Export)
async def export_run(run: Run) -> Response:
    """Get the document that `rolemesh runs export` writes."""
    return Response((await run.export()).encode(), media_type=ExactJSONResponse.media_type)


@router.post("/runs/{id}/signals/{name}", status_code=202, response_model=None, openapi_extra=_ANY_JSON_BODY)
async def signal_run(
    run: Run,
    name: Segment,
    request: Request,
    idempotency_key: Annotated[str | None, Header(description="The same name and key count once.")] = None,
    key_in_query: Annotated[Filter, Query(alias="idempotency_key", description="For a key that is not ASCII.")] = None,
) -> Response:
    """The body is the signal's value, as JSON. Once this answers, the signal is stored."""
    value = await request.json() if await request.body() else None
    await run.signal(name, value, idempotency_key=key_in_query or idempotency_key)
    return ExactJSONResponse({"id": run.id, "signal": name}, 202)


@router.post("/runs/{id}/cancel", response_model=RunInfo)
async def cancel_run(run: Run, caller: CurrentCaller) -> Response:
    await run.cancel()
    return ExactJSONResponse(await _info_for(caller, run))


@router.post("/runs/{id}/fork", status_code=202, response_model=RunInfo)
async def fork_run(run: Run, caller: CurrentCaller, body: Fork) -> Response:
    """Start a new run that reuses what succeeded upstream of `step`."""
    options = {name: value for name, value in body if name in body.model_fields_set}
    if caller.tenant is not None:  # Someone else may have given the original a priority that this key may not use.
        inherited = min((await run.info()).priority, MAX_PRIORITY)
        options["priority"] = inherited if body.priority is None else check_priority(body.priority)
    fork = await run.fork(**options)
    return ExactJSONResponse(await fork.info(), 202, {"Location": f"/v1/runs/{quote(fork.id, safe='')}"})


@router.post("/runs/{id}/resume", response_model=RunInfo)
async def resume_run(run: Run, body: Resumption | None = None) -> Response:
    """Go on with a failed or cancelled run, under a new budget if one is given."""
    await run.resume(**dict(body or {}))
    return ExactJSONResponse(await run.info())
