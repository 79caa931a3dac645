"""What people attend to: approvals, dead letters and roles."""

from dataclasses import dataclass
from typing import Any

from fastapi import Response
from pydantic import Field

from rolemesh.client.asynchronous import UNCHANGED, AsyncClient
from rolemesh.client.paging import Page
from rolemesh.client.views import MeshStatus, RoleStatus, RunInfo
from rolemesh.server.api.common import Body, Client, Cursor, Limit, MayRepeat, Segment, api_router
from rolemesh.server.auth import Writer
from rolemesh.server.responses import ExactJSONResponse
from rolemesh.server.tokens import Caller
from rolemesh_protocol.errors import Code, NotFound
from rolemesh_protocol.messages.waits import Approval
from rolemesh_protocol.runs.records import DeadLetter

router = api_router()


class Decision(Body):
    by: str = Field("", max_length=80)
    """Who decided. It is recorded with how they came in, as in `Ann (API)`."""
    note: str | None = None

    def signed(self, caller: Caller) -> dict[str, Any]:
        return {"by": Caller(caller.name or self.by, True, caller.by_cookie).by, "note": self.note}


class Consent(Decision, MayRepeat):
    pass


class Rejection(Decision):
    release: bool = False
    """Give a thread that was handed over back to the roles."""


class Answer(Rejection):
    value: Any


class Correction(MayRepeat):
    input: Any = None
    """Replaces the task's input, if it is given at all."""


@dataclass(frozen=True)
class Release:
    released: bool


@router.get("/approvals", response_model=Page[Approval])
async def list_approvals(client: Client, run: str | None = None, limit: Limit = 50, cursor: Cursor = None) -> Response:
    """What waits for a person, newest first."""
    return ExactJSONResponse(await client.browse.approvals(run=run, limit=limit, cursor=cursor))


@router.get("/approvals/{id}", response_model=Approval)
async def get_approval(client: Client, id: Segment) -> Response:
    return ExactJSONResponse(await client.approval(id))


@router.post("/approvals/{id}/approve", response_model=Approval)
async def approve(client: Client, caller: Writer, id: Segment, body: Consent | None = None) -> Response:
    body = body or Consent()
    return ExactJSONResponse(await client.approve(id, repeat_writes=body.repeat_writes, **body.signed(caller)))


@router.post("/approvals/{id}/reject", response_model=Approval)
async def reject(client: Client, caller: Writer, id: Segment, body: Rejection | None = None) -> Response:
    body = body or Rejection()
    return ExactJSONResponse(await client.reject(id, release=body.release, **body.signed(caller)))


@router.post("/approvals/{id}/answer", response_model=Approval)
async def answer(client: Client, caller: Writer, id: Segment, body: Answer) -> Response:
    return ExactJSONResponse(await client.answer(id, body.value, release=body.release, **body.signed(caller)))


@router.post("/threads/{id}/release", response_model=Release)
async def release_thread(client: Client, id: Segment) -> Response:
    """Give a thread that is with a person back to the roles."""
    return ExactJSONResponse(Release(await client.release(id)))


@router.get("/dead-letters", response_model=Page[DeadLetter])
async def list_dead_letters(
    client: Client, role: str | None = None, code: str | None = None, limit: Limit = 50, cursor: Cursor = None
) -> Response:
    return ExactJSONResponse(await client.browse.dead_letters(role=role, code=code, limit=limit, cursor=cursor))


@router.get("/dead-letters/{id}", response_model=DeadLetter)
async def get_dead_letter(client: Client, id: Segment) -> Response:
    return ExactJSONResponse(await client.dead_letter(id))


@router.post("/dead-letters/{id}/redrive", response_model=RunInfo)
async def redrive(client: Client, id: Segment, body: Correction | None = None) -> Response:
    """Gives the run that goes on: the failed run itself, or a fork of one that succeeded."""
    body = body or Correction()
    corrected = body.input if "input" in body.model_fields_set else UNCHANGED
    (run,) = await client.redrive(id, input=corrected, repeat_writes=body.repeat_writes)
    return ExactJSONResponse(await run.info())


@router.post("/dead-letters/{id}/discard", status_code=204)
async def discard(client: Client, id: Segment) -> Response:
    await client.discard(id)
    return Response(status_code=204)


@router.get("/roles", response_model=MeshStatus)
async def list_roles(client: Client) -> Response:
    """Each role's workers and backlog, with the mesh's totals."""
    return ExactJSONResponse(await client.status())


async def _role(client: AsyncClient, name: str) -> RoleStatus:
    if role := (await client.status()).roles.get(name):
        return role
    raise NotFound(f"the mesh has no role {name!r:.80}", code=Code.UNKNOWN_ROLE)


@router.post("/roles/{name}/pause", response_model=RoleStatus)
async def pause_role(client: Client, name: Segment) -> Response:
    await client.pause((await _role(client, name)).name)
    return ExactJSONResponse((await client.status([name])).roles[name])


@router.post("/roles/{name}/resume", response_model=RoleStatus)
async def resume_role(client: Client, name: Segment) -> Response:
    await client.unpause((await _role(client, name)).name)
    return ExactJSONResponse((await client.status([name])).roles[name])
