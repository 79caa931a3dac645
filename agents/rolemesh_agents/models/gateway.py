"""One model call: from the journal, or else past the limits and budgets to the first model that answers."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Any

import structlog

from rolemesh_agents.calls import spans
from rolemesh_agents.calls.admission import Admission, RateLimited
from rolemesh_agents.calls.measurements import Measurement
from rolemesh_agents.calls.tracker import CallTracker
from rolemesh_agents.models import context_window as window
from rolemesh_agents.models.chat import Chat, Provider, ProviderError, Reply, ToolCall
from rolemesh_agents.models.prices import Pricing
from rolemesh_agents.models.tokens import estimate, estimate_text
from rolemesh_protocol.dispatch.limit_needs import LimitNeeds
from rolemesh_protocol.duration import format_duration
from rolemesh_protocol.errors import CallFailed, Code
from rolemesh_protocol.mesh.model import Model
from rolemesh_protocol.messages.result import Usage, default_budget
from rolemesh_protocol.runs.calls import JournalEntry, Receipt, Reservation
from rolemesh_protocol.secrets import Scrubber

log = structlog.get_logger()

_STRIKES = 6
"""Waits in a row, over all workers, after which a 429 is no longer waited out."""

_REQUESTS = 20
_HOLD_BEFORE_FALLBACK = 5.0


@dataclass
class ModelEndpoint:
    name: str
    spec: Model
    provider: Provider
    pricing: Pricing = field(init=False)
    needs: LimitNeeds = field(init=False)
    underestimate: float = 1.0
    """How far the provider's count of a request has been above ours."""

    def __post_init__(self) -> None:
        self.pricing, self.needs = Pricing(self.spec), LimitNeeds(self.spec)


def reply_of(entry: JournalEntry) -> Reply:
    said = entry.result
    calls = tuple(ToolCall(*call) for call in said["calls"])
    return Reply(said["text"], calls, said["finish"], native=said["native"])


class ModelGateway:
    def __init__(
        self, chain: Callable[[str], Awaitable[list[ModelEndpoint]]], admission: Admission, scrub: Scrubber
    ) -> None:
        """`chain` gives a model and its fallbacks."""
        self._chain, self._admission, self._scrub = chain, admission, scrub

    async def ask(
        self, session: CallTracker, model: str, identity: str, news: Any, chat: Callable[[], Awaitable[Chat]]
    ) -> tuple[Reply, JournalEntry]:
        """`identity` is a digest of the conversation so far, and `news` is what the journal lacks of it."""
        entry = await self.call(session, session.journal.key("model", model, identity), model, news, chat)
        return reply_of(entry), entry

    async def call(
        self, session: CallTracker, key: str, model: str, news: Any, chat: Callable[[], Awaitable[Chat]], **links: Any
    ) -> JournalEntry:
        """The journal's entry of this key, after the call has been made if need be. `links` are its other fields."""

        async def call() -> JournalEntry:
            began, endpoints = time.monotonic(), await self._chain(model)
            endpoint, reply, receipt, reservation = await self._first_answer(session, endpoints, await chat())
            result = {
                "model": endpoint.name,
                "text": reply.text,
                "calls": [[call.name, call.arguments] for call in reply.calls],
                "finish": reply.finish,
                "native": reply.native,
                "usage": receipt.usage and receipt.usage.model_dump(),
                "estimated": receipt.estimated,
            }
            seconds = round(time.monotonic() - began, 4)
            result = self._scrub.data(result)
            entry = session.journal.add(key, "model", model, news, done=True, result=result, seconds=seconds, **links)
            session.asked.add(entry.number)
            await self._settle(session, receipt, reservation)
            return entry

        return session.journal.find(key) or await session.fly(call)

    async def ask_unrecorded(self, session: CallTracker, endpoint: ModelEndpoint, chat: Chat) -> Reply:
        """Limited and paid for like any other, but as a part of a call in flight that has its own entry."""
        _, reply, receipt, reservation = await self._first_answer(session, [endpoint], chat)
        await self._settle(session, receipt, reservation)
        return reply

    async def _first_answer(
        self, session: CallTracker, endpoints: list[ModelEndpoint], chat: Chat
    ) -> tuple[ModelEndpoint, Reply, Receipt, Reservation]:
        failures: list[ProviderError] = []
        for endpoint in endpoints:
            try:
                return endpoint, *await self._answer(session, endpoint, chat, last=endpoint is endpoints[-1])
            except ProviderError as error:
                failures.append(error)
                log.warning("model call failed", model=endpoint.name, trouble=error.trouble, error=str(error))
        passing = [error for error in failures if error.trouble in ("transient", "rate_limited", "adjusted")]
        too_long = all(error.trouble == "too_long" for error in failures)
        raise CallFailed(
            Code.CONTEXT_EXCEEDED if too_long else Code.PROVIDER_ERROR,
            self._scrub("; then ".join(map(str, failures))),
            retryable=bool(passing),
            after=min((error.after for error in passing), key=lambda after: after or 0, default=None),
        )

    async def _answer(
        self, session: CallTracker, endpoint: ModelEndpoint, whole: Chat, *, last: bool
    ) -> tuple[Reply, Receipt, Reservation]:
        """Raises ProviderError once this model is not worth asking again."""
        chat = window.fit(whole, endpoint.name, endpoint.pricing.context_window, endpoint.spec.max_output_tokens)
        requests = 0
        while True:
            requests += 1
            guess = estimate(chat)
            reservation = self._reservation(session, endpoint, round(guess * endpoint.underestimate))
            try:
                await self._admission.admit(session, reservation, longest_hold=None if last else _HOLD_BEFORE_FALLBACK)
            except RateLimited as held:
                message = f"model {endpoint.name} is rate limited for another {format_duration(held.seconds)}"
                raise ProviderError("rate_limited", message, after=held.seconds) from None
            began = time.monotonic()
            try:
                reply = await spans.model(endpoint.name, endpoint.spec, chat, endpoint.provider.ask(chat))
            except ProviderError as error:
                session.readings.append(Measurement("model_error", endpoint.name, outcome=error.trouble))
                limited = error.trouble == "rate_limited"
                strikes = await session.ledger.hold_back(endpoint.name, error.after) if limited else 0
                lost = reservation.usage if error.billed else None
                await self._settle(session, Receipt(reservation.id, lost, estimated=error.billed), reservation)
                shorter = window.condense_all(whole) if error.trouble == "too_long" else chat
                again = shorter != chat or error.trouble == "adjusted" or (limited and strikes < _STRIKES)
                if not again or requests >= _REQUESTS:
                    raise
                chat = shorter
                continue
            usage = reply.usage or Usage(input_tokens=guess, output_tokens=_size_of(reply, endpoint.spec))
            endpoint.underestimate = max(1 + (endpoint.underestimate - 1) * 0.99, usage.input_tokens / guess)
            if room := endpoint.pricing.context_window:
                session.readings.append(Measurement("context_use", endpoint.name, usage.input_tokens / room))
            if usage.usd is None:
                usd = endpoint.pricing.cost(usage.input_tokens, usage.output_tokens)
                usage = usage.model_copy(update={"usd": usd})
            seconds = round(time.monotonic() - began, 4)
            return reply, Receipt(reservation.id, usage, reply.usage is None, seconds), reservation

    def _reservation(self, session: CallTracker, endpoint: ModelEndpoint, input_tokens: int) -> Reservation:
        request, output_tokens = session.request, endpoint.spec.max_output_tokens
        usd = endpoint.pricing.ceiling(input_tokens, output_tokens)
        most = Usage(input_tokens=input_tokens, output_tokens=output_tokens, usd=usd)
        budgets = request.budgets or default_budget(request.idempotency_key or request.task_id)
        needs = [replace(need, tokens=most.tokens) for need in endpoint.needs.of({"input": session.payload})]
        limited = self._admission.with_limits(needs, usd or 0)
        if usd is None and (any(budget.usd for budget in budgets) or any(limit.usd_per_day for _, limit in limited)):
            message = f"model {endpoint.name} has no known price, so no cap on money can hold. Give it a `price`"
            raise CallFailed(Code.MISCONFIGURED, message)
        return Reservation(session.new_id(), limited, request.ready_at or time.time(), endpoint.name, most, budgets)

    async def _settle(self, session: CallTracker, receipt: Receipt, reservation: Reservation) -> None:
        await session.save(receipt)
        self._admission.released(reservation)


def _size_of(reply: Reply, spec: Model) -> int:
    if reply.finish == "length":
        return spec.max_output_tokens
    text = reply.text + "".join(call.name + call.arguments for call in reply.calls)
    return max(1, min(spec.max_output_tokens, estimate_text(text)))
