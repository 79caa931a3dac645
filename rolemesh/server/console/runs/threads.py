"""These routes list threads, show one as a conversation, and send it a message or an answer."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import takewhile
from typing import Any

from fastapi import APIRouter, Request, Response

from rolemesh.client.inspection.turns import Turn
from rolemesh.client.views import RunInfo
from rolemesh.server.auth import caller_of, client_of
from rolemesh.server.console.forms import posting
from rolemesh.server.console.forms.schema_form.form import SchemaForm
from rolemesh.server.console.rendering import PageRoute, Text, redirect, refused, render_page
from rolemesh.server.console.runs import values
from rolemesh.server.console.runs.run_list import find_runs
from rolemesh.server.exposed.messages import input_of, reply_of
from rolemesh_protocol import ids, jsonvalue
from rolemesh_protocol.errors import Conflict, InvalidInput, NotFound, RolemeshError
from rolemesh_protocol.expressions import Template
from rolemesh_protocol.jsonvalue import as_text
from rolemesh_protocol.key_paths import value_at, walk
from rolemesh_protocol.mesh.model import ChatMapping, Mesh
from rolemesh_protocol.messages.waits import Approval
from rolemesh_protocol.runs.records import RunStatus

_SCANNED_RUNS = 300
_TURNS = 20

router = APIRouter(route_class=PageRoute)


@router.get("/threads")
async def list_threads(request: Request, cursor: str = "") -> Response:
    """The store has no index of threads, so each page shows the threads of a page of runs."""
    client = client_of(request)
    found = await find_runs(client, _SCANNED_RUNS, cursor)
    latest: dict[tuple[str | None, str], RunInfo] = {}
    for run in found.items:
        if run.thread:
            latest.setdefault((run.tenant, run.thread), run)
    return await render_page(
        request,
        "runs/threads",
        latest=list(latest.values()),
        found=found,
        cursor=cursor,
    )


@router.get("/thread")
async def show_thread(
    request: Request, id: str = "", tenant: str = "", workflow: str = "", cursor: str = ""
) -> Response:
    """Without an `id`, this begins a new thread."""
    if not id.strip():
        return redirect("/thread", id=f"chat-{ids.new_id()[-8:]}", tenant=tenant.strip(), workflow=workflow)
    page = await _page(request, id, tenant.strip(), workflow, cursor)
    return await render_page(request, "runs/thread", **page)


@router.post("/thread")
async def send_message(
    request: Request, id: Text, workflow: Text, token: Text, message: Text = "", tenant: Text = ""
) -> Response:
    """`token` is new on each page, so a form that is sent twice starts one run."""
    message = message.replace("\r\n", "\n")
    try:
        if not message.strip():
            raise InvalidInput("the message is empty")
        chat = await _chat_of(request, workflow)
        history = await _history(request, id, tenant, token, chat)
        await client_of(request).submit(
            workflow,
            input_of(chat, message, history=history),
            id=_run_id(token, message, workflow),
            tenant=tenant or None,
            thread=id,
        )
    except RolemeshError as problem:
        if not caller_of(request).may("read"):
            raise
        return refused(request, "runs/thread", problem, **await _page(request, id, tenant, workflow), typed=message)
    return redirect("/thread", id=id, tenant=tenant, workflow=workflow)


@router.post("/thread/answer")
async def answer_question(request: Request) -> Response:
    """Answer exactly the question that was shown. The thread's next message could too, so `submit` is enough."""
    client = client_of(request)
    posted = await posting.posted_fields(request)
    id = posting.text_of(posted, "id")
    question = await client.approval(id)
    if question.kind != "user" or not question.thread:
        raise NotFound(f"there is no question {id} for the user of a thread")
    posting.require_read(request)
    if question.status != "pending":
        raise Conflict(f"This question is already {question.status}. Your answer changed nothing.")
    form = _answer_form(question)
    await form.read(posted, posting.file_store(request, question.tenant))

    async def answer() -> Response:
        await client.answer(id, form.value, by=caller_of(request).by)
        return redirect("/thread", id=question.thread, tenant=question.tenant)

    page = await _page(request, question.thread, question.tenant or "", "")
    page["answer_forms"][id] = form
    return await posting.act_or_draw(request, [form], answer, "runs/thread", **page, sent_form=id)


def _answer_form(question: Approval) -> SchemaForm:
    return SchemaForm("answer", question.output_schema)


def _run_id(token: str, message: str, workflow: str) -> str:
    return f"{token}-{jsonvalue.fingerprint([message, workflow])[:6]}"


async def _turns(request: Request, thread: str, tenant: str, cursor: str = "") -> tuple[list[Turn], str | None]:
    """Return a page of turns, and the cursor of the earlier ones."""
    client = client_of(request)
    owner = tenant or caller_of(request).tenant
    found = await find_runs(client, _TURNS, cursor, thread=thread, tenant=owner)
    # With no tenant, the list also has the threads of this name that belong to tenants.
    return await client.inspector.turns(*(run.id for run in found.items if run.tenant == owner)), found.next


async def _page(request: Request, thread: str, tenant: str, workflow: str, cursor: str = "") -> dict[str, Any]:
    turns, earlier = await _turns(request, thread, tenant, cursor)
    chats = {name: await _chat_of(request, name) for name in {turn.run.workflow for turn in turns}}
    workflow = workflow or (turns[-1].run.workflow if turns else "")
    questions = [question for turn in turns for question in turn.questions]
    return {
        "thread": thread,
        "tenant": tenant,
        "turns": [(turn, *_exchange(chats[turn.run.workflow], turn)) for turn in turns],
        "answer_forms": {each.id: _answer_form(each) for each in questions if each.status == "pending"},
        "cursor": cursor,
        "earlier": earlier,
        "workflow": workflow,
        "workflows": sorted({*await client_of(request).inspector.workflow_names(), workflow} - {""}),
        "token": ids.new_id(),
        "show": values.show,
        "files_of": values.files_of,
    }


async def _chat_of(request: Request, workflow: str) -> ChatMapping:
    """Find the workflow's `chat` as the leader exposes it, or else in the server's own mesh.yaml."""
    for protocol in ("chat", "a2a"):
        if exposed := (await client_of(request).exposed.workflows(protocol)).get(workflow):
            return exposed.chat
    read_mesh: Callable[[], Mesh] | None = request.app.state.read_mesh
    declared = read_mesh().workflows.get(workflow) if read_mesh else None
    return declared.chat if declared else ChatMapping()


def _exchange(chat: ChatMapping, turn: Turn) -> tuple[Any, Any]:
    """Return a turn's message and reply. If the mapping does not fit the run, they are its whole input and output."""
    message, reply = turn.input, turn.run.output
    with suppress(LookupError, TypeError):
        message = next(_messages_in(chat, turn.input), message)
    if turn.run.status is RunStatus.SUCCEEDED and chat.reply != ChatMapping().reply:
        with suppress(RolemeshError):
            reply = reply_of(chat, reply)
    return message, reply


def _messages_in(chat: ChatMapping, run_input: Any) -> Iterator[Any]:
    """Yield the parts of the input in which the mapping has put the message unchanged."""
    paths = (path for path, part in walk(chat.input) if str(part).replace(" ", "") == "{{message}}")
    return (value_at(run_input, path) for path in paths)


async def _history(request: Request, thread: str, tenant: str, token: str, chat: ChatMapping) -> list[dict[str, str]]:
    """Return the latest turns that have a reply, for a mapping that uses `history`."""
    if chat.input is None or "history" not in Template(chat.input).names or not caller_of(request).may("read"):
        return []
    turns, _ = await _turns(request, thread, tenant)
    history = []
    for turn in takewhile(lambda turn: token not in turn.run.id, turns):  # A repeated form must give the same input.
        if turn.run.status is RunStatus.SUCCEEDED:
            for role, said in zip(("user", "assistant"), _exchange(chat, turn), strict=True):
                history.append({"role": role, "content": as_text(said)})
    return history
