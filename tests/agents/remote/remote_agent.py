"""An agent that is written with the A2A SDK's own server classes. The text of its first message says what it does."""

import asyncio
import threading
from contextlib import contextmanager

import uvicorn
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCard, AgentInterface, Message, Part, Role, Task, TaskState, TaskStatus
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from rolemesh.server.listener import listen, url_of


class Agent(AgentExecutor):
    def __init__(self):
        self.messages = []
        self.earlier_tasks = set()
        """A worker may still read or cancel these tasks of earlier tests. Such a request gets no record or fault."""
        self.reset()

    def reset(self):
        self.earlier_tasks = self.earlier_tasks | {message.task_id for message in self.messages if message.task_id}
        self.messages, self.cancelled, self.headers = [], [], []
        self.faults = []
        """Each of the next POST requests gets one of these statuses. A request with 502 is carried out first."""
        self.canned = None
        """If set, this is the JSON-RPC result of every POST request, as an agent without Protobuf writes it."""
        self.retry_after = {"Retry-After": "0.3"}
        self.released = threading.Event()
        self.answering = threading.Event()
        self.answering.set()

    async def execute(self, context, event_queue):
        message = context.message
        self.messages.append(message)
        text = message.parts[0].text
        if text == "direct":
            return await event_queue.enqueue_event(
                Message(message_id="m", role=Role.ROLE_AGENT, parts=[Part(text="hi")])
            )
        await wait_for(self.answering)
        if not context.current_task:
            status = TaskStatus(state=TaskState.TASK_STATE_SUBMITTED)
            await event_queue.enqueue_event(Task(id=context.task_id, context_id=context.context_id, status=status))
        else:
            await asyncio.sleep(0.2)  # For this long, the task still shows the question that has been answered.
        task = TaskUpdater(event_queue, context.task_id, context.context_id)
        endings = {"fail": task.failed, "reject": task.reject, "ask": task.requires_input, "auth": task.requires_auth}
        if text in endings and not self.released.is_set():
            return await endings[text](task.new_agent_message([Part(text=f"Why {text}?")]))
        await task.start_work()
        if text == "hold":
            await wait_for(self.released)
        parts = {
            "link": [Part(text="See "), Part(text="this."), Part(url=f"{self.url}/linked", filename="a.pdf")],
            "huge": [Part(text="x" * 33 * 2**20)] if text == "huge" else [],
        }
        await task.add_artifact(parts.get(text, list(message.parts)))
        return await task.complete()

    async def cancel(self, context, event_queue):
        if context.task_id not in self.earlier_tasks:
            self.cancelled.append(context.task_id)
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


async def wait_for(event):
    while not event.is_set():  # noqa: ASYNC110 - the test's thread sets it
        await asyncio.sleep(0.01)


def with_body(body, receive):
    """Return an ASGI `receive` that gives a body which has already been read."""
    unread = [{"type": "http.request", "body": body}]

    async def receive_again():
        return unread.pop() if unread else await receive()

    return receive_again


@contextmanager
def remote_agent():
    """The cards at /rest.json and /elsewhere.json offer HTTP+JSON, and this same server under another origin."""
    agent, listener = Agent(), listen("127.0.0.1", 0)
    agent.url = url = url_of(*listener.getsockname())

    def card(binding, at):
        interface = AgentInterface(url=at, protocol_binding=binding, protocol_version="1.0")
        return AgentCard(name="remote", version="1", supported_interfaces=[interface])

    handler = DefaultRequestHandler(agent, InMemoryTaskStore(), card("JSONRPC", f"{url}/rpc"))
    elsewhere = card("JSONRPC", f"{url.replace('127.0.0.1', 'localhost')}/rpc")
    inner = Starlette(
        routes=[
            *create_agent_card_routes(card("JSONRPC", f"{url}/rpc")),
            *create_agent_card_routes(card("HTTP+JSON", url), card_url="/rest.json"),
            *create_agent_card_routes(elsewhere, card_url="/elsewhere.json"),
            Route("/linked", lambda _: JSONResponse({})),
            *create_jsonrpc_routes(handler, "/rpc"),
            *create_rest_routes(handler),
        ]
    )

    async def app(scope, receive, send):
        record = agent.headers  # The test's thread may reset the agent during this request.
        body = await Request(scope, receive).body()
        receive = with_body(body, receive)
        if any(task in scope["path"] or task.encode() in body for task in agent.earlier_tasks):
            return await inner(scope, receive, send)
        record.append({name.decode(): value.decode() for name, value in scope["headers"]} | scope)
        if scope["method"] == "POST" and agent.canned:
            return await JSONResponse({"jsonrpc": "2.0", "id": 1, "result": agent.canned})(scope, receive, send)
        if not (scope["method"] == "POST" and agent.faults):
            return await inner(scope, receive, send)
        status = agent.faults.pop(0)
        if status == 502:
            await inner(scope, receive, lambda _: asyncio.sleep(0))
        return await Response(None, status, {**agent.retry_after, "Location": f"{url}/linked"})(scope, receive, send)

    config = uvicorn.Config(app, log_config=None, lifespan="off", ws="none", timeout_graceful_shutdown=1)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield agent
    finally:
        server.should_exit = True
        thread.join()
