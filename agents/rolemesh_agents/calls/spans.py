"""Spans for attempts and their calls, by OpenTelemetry's GenAI conventions. Without a tracer, these do nothing."""

import time
from collections.abc import Awaitable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, Protocol
from urllib.parse import urlsplit

from rolemesh_agents.models.chat import Chat, ChatMessage, ProviderError, Reply, UserMessage
from rolemesh_agents.roles.outcome import Outcome
from rolemesh_protocol import ids
from rolemesh_protocol.mesh.model import Model
from rolemesh_protocol.messages.envelope import Envelope
from rolemesh_protocol.runs.calls import JournalEntry

_PROVIDERS = {"openai-compatible": "openai", "google": "gcp.gemini"}


class Span(Protocol):
    wants_content: bool

    def set(self, attributes: Mapping[str, Any]) -> None: ...

    def content(self, name: str, value: Any) -> None: ...

    def fail(self, code: str, message: str | None = None) -> None: ...

    def end(self, at: float | None = None) -> None: ...

    def current(self) -> AbstractContextManager[None]: ...


class Tracer(Protocol):
    def start(
        self,
        name: str,
        attributes: Mapping[str, Any],
        *,
        own: str | None = None,
        parent: str | None = None,
        at: float | None = None,
        client: bool = False,
    ) -> Span: ...

    def share(self) -> None: ...

    def flush(self) -> None: ...


_tracer: Tracer | None = None
_open: set[Span] = set()


def use(tracer: Tracer | None) -> None:
    """Call this once the handler's module is loaded, as that may set up OpenTelemetry by itself."""
    global _tracer
    _tracer = tracer
    if tracer:
        tracer.share()


def finish() -> None:
    """The process is about to end, perhaps with handlers that would not stop."""
    for span in _open.copy():
        span.fail("abandoned")
        span.end()
    if _tracer:
        _tracer.flush()


@contextmanager
def _during(span: Span) -> Iterator[Span]:
    _open.add(span)
    try:
        with span.current():
            yield span
    except ProviderError as error:
        span.fail(error.trouble, str(error))
        raise
    except BaseException as error:
        span.fail(type(error).__name__)
        raise
    finally:
        _open.discard(span)
        span.end()


def _attempt_span(tracer: Tracer, request: Envelope, at: float | None = None) -> Span:
    attributes = {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": request.receiver,
        "gen_ai.conversation.id": request.thread,
        "rolemesh.run.id": request.run_id,
        "rolemesh.task.id": request.task_id,
        "rolemesh.step": request.step,
        "rolemesh.attempt": request.attempt,
    }
    own = ids.inner_span(request.traceparent, request.msg_id)
    return tracer.start(f"invoke_agent {request.receiver}", attributes, own=own, parent=request.traceparent, at=at)


async def attempt(request: Envelope, running: Awaitable[Outcome]) -> Outcome:
    if _tracer is None:
        return await running
    with _during(_attempt_span(_tracer, request)) as span:
        ended = await running
        span.set({"rolemesh.outcome": "failed" if ended.error else "suspended" if ended.suspended else "succeeded"})
        if ended.error:
            span.fail(ended.error.code, ended.error.message)
        return ended


def killed(request: Envelope, seconds: float) -> None:
    """For an attempt whose child process was killed to stop it."""
    if _tracer:
        span = _attempt_span(_tracer, request, time.time() - seconds)
        span.set({"rolemesh.outcome": "killed"})
        span.fail("killed")
        span.end()


@contextmanager
def tool(entry: JournalEntry) -> Iterator[None]:
    """Around a call that fills in its entry."""
    if _tracer is None:
        yield
        return
    attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": entry.name}
    with _during(_tracer.start(f"execute_tool {entry.name}", attributes | {"gen_ai.tool.type": "function"})) as span:
        span.content("gen_ai.tool.call.arguments", entry.request)
        yield
        if entry.error:
            span.fail(entry.error.code, entry.error.message)
        elif entry.done:
            span.content("gen_ai.tool.call.result", entry.result)
        else:
            span.fail("cut_off")


async def model(name: str, spec: Model, chat: Chat, asking: Awaitable[Reply]) -> Reply:
    """One request to a provider."""
    if _tracer is None:
        return await asking
    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": _PROVIDERS.get(spec.provider, spec.provider),
        "gen_ai.request.model": spec.model,
        "gen_ai.request.max_tokens": spec.max_output_tokens,
        "gen_ai.request.temperature": spec.temperature,
        "gen_ai.output.type": "json" if chat.schema else None,
        "rolemesh.model": name,
    }
    with suppress(ValueError):
        server = urlsplit(spec.base_url or "")
        attributes |= {"server.address": server.hostname, "server.port": server.port}
    with _during(_tracer.start(f"chat {spec.model}", attributes, client=True)) as span:
        if span.wants_content:
            span.content("gen_ai.system_instructions", _text(chat.system))
            span.content("gen_ai.input.messages", [_message(turn) for turn in chat.turns])
        reply = await asking
        finish = "content_filter" if reply.finish == "refusal" else "tool_call" if reply.calls else reply.finish
        span.set({"gen_ai.response.finish_reasons": [finish]})
        if used := reply.usage:
            span.set({"gen_ai.usage.input_tokens": used.input_tokens, "gen_ai.usage.output_tokens": used.output_tokens})
        if span.wants_content:
            span.content("gen_ai.output.messages", [_message(reply) | {"finish_reason": finish}])
        return reply


def _text(text: str) -> list[dict[str, Any]]:
    return [{"type": "text", "content": text}] if text else []


def _message(turn: ChatMessage) -> dict[str, Any]:
    if isinstance(turn, UserMessage):
        return {"role": "user", "parts": _text(turn.text)}
    if isinstance(turn, Reply):
        calls = [{"type": "tool_call", "name": call.name, "arguments": call.arguments} for call in turn.calls]
        return {"role": "assistant", "parts": _text(turn.text) + calls}
    return {"role": "tool", "parts": [{"type": "tool_call_response", "response": text} for text in turn.texts]}
