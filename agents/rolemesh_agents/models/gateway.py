"""This module is the one path for a model call: look in the journal, reserve, call the provider, settle and record."""

import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import structlog

from rolemesh_agents.calls.admission import Admission, RateLimited
from rolemesh_agents.calls.journal import Journal
from rolemesh_agents.calls.measurements import Measurement
from rolemesh_agents.calls.tracker import CallTracker
from rolemesh_agents.models import context_window
from rolemesh_agents.models.accounting import RequestAccount
from rolemesh_agents.models.catalog import ModelCatalog, ModelEndpoint
from rolemesh_agents.models.chat import Chat, FailureKind, InputCount, ProviderError, Reply, ToolCall
from rolemesh_agents.models.reasoning import ran_out_while_reasoning, without_reasoning
from rolemesh_agents.models.rejections import predictable, request_digest
from rolemesh_agents.models.text_stream import ReplyWriter, TextStream
from rolemesh_agents.models.tracing import ask_traced
from rolemesh_agents.models.unanswered import UnansweredCalls
from rolemesh_protocol.duration import format_duration
from rolemesh_protocol.errors import CallFailed, Code
from rolemesh_protocol.messages.envelope import Envelope
from rolemesh_protocol.runs.calls import AttemptStore, JournalEntry, Receipt, Reservation
from rolemesh_protocol.secrets import Scrubber

log = structlog.get_logger()

_MAX_RATE_LIMITS = 6
"""After this many 429s in a row, counted over all workers, a call no longer waits and tries again."""
_MAX_BAD_SAMPLES = 3
_MAX_REQUESTS = 20
_WAIT_BEFORE_FALLBACK = 5.0


class _Response(NamedTuple):
    """This is a reply whose reservation has not been settled yet."""

    account: RequestAccount
    reply: Reply
    reservation: Reservation
    receipt: Receipt


def reply_of(entry: JournalEntry) -> Reply:
    """The reply that a model call's journal entry holds."""
    result = entry.result
    calls = tuple(ToolCall(*call) for call in result["calls"])
    count = None
    if "input_estimate" in result and not result["estimated"]:
        count = InputCount(result["model"], result["usage"]["input_tokens"], result["input_estimate"])
    return Reply(result["text"], calls, result["finish"], native=result["native"], input_count=count)


@dataclass
class ModelGateway:
    """The gateway makes one attempt's model calls, with fallbacks, and under its limits and budgets."""

    catalog: ModelCatalog
    request: Envelope
    task_input: Any
    """A limit's key may be an expression over the input."""
    journal: Journal
    tracker: CallTracker
    admission: Admission
    store: AttemptStore
    scrub: Scrubber

    @cached_property
    def _unanswered(self) -> UnansweredCalls:
        return UnansweredCalls(self.store, self.request.attempt, self.journal.revision)

    async def call(
        self,
        key: str,
        model: str,
        added: Any,
        build_chat: Callable[[], Awaitable[Chat]],
        *,
        stream: TextStream | None = None,
        avoid: Collection[str] = (),
        **fields: Any,
    ) -> JournalEntry:
        """Return the journal entry with this key, and make the call first if there is none.

        `added` is the part of the chat that earlier entries do not hold. `fields` are further fields of the entry.
        The entry's number is the call's id, which its `model_call` event carries too.

        The models in `avoid` are not asked, and neither is one that would repeat a rejected reply to this request.
        If that leaves none, the new entry is a copy of that reply, which costs nothing.

        The reply replaces what `stream` held. When the call ends, the stream holds the reply's answer, also if the
        entry was replayed. It holds nothing if the call failed or the reply is no answer, such as a tool call.
        """
        writer = ReplyWriter(stream) if stream else None

        async def ask_and_record() -> JournalEntry:
            began = time.monotonic()
            endpoints = await self.catalog.open_for_call(model)
            chat = await build_chat()
            fields["sent"] = sent = request_digest(endpoints, chat)
            known = predictable(self.journal, sent)
            skipped = [each.name for each in endpoints if each.name in known or each.name in avoid]
            endpoints = [each for each in endpoints if each.name not in skipped]
            if not endpoints:
                earlier = [reply for name, reply in known.items() if name not in avoid][-1]
                copy = earlier.result | {"usage": None, "estimated": True}
                fields["temperature"] = earlier.temperature
                return self.journal.add(key, "model", model, added, done=True, result=copy, **fields)
            async with self._unanswered.watching(key, model, added):
                account, reply, reservation, receipt = await self._ask_with_fallbacks(endpoints, chat, writer, skipped)
            fields["temperature"] = None if reply.temperature_dropped else account.chat.settings.temperature
            result = {
                "model": account.endpoint.name,
                "text": reply.text,
                "calls": [[call.name, call.arguments] for call in reply.calls],
                "finish": reply.finish,
                "native": reply.native,
                "usage": receipt.usage and receipt.usage.model_dump(),
                "estimated": receipt.estimated,
                "input_estimate": account.estimate,
            }
            seconds = round(time.monotonic() - began, 4)
            result = self.scrub.data(result)
            entry = self.journal.add(key, "model", model, added, done=True, result=result, seconds=seconds, **fields)
            await self.admission.settle(reservation, replace(receipt, call=entry.number))
            return entry

        entry = self.journal.find(key) or await self.tracker.run(ask_and_record)
        if writer:
            writer.finish(reply_of(entry))
        return entry

    async def call_unrecorded(self, endpoint: ModelEndpoint, chat: Chat) -> Reply:
        """Make a call that is limited and paid for as usual, inside another call that records the result."""
        response = await self._ask_with_fallbacks([endpoint], chat, None)
        await self.admission.settle(response.reservation, response.receipt)
        return response.reply

    def would_repeat(self, entries: Sequence[JournalEntry]) -> bool:
        """Whether all of these are model calls, and making them again could give only replies that were rejected."""
        passed_over: dict[int | None, set[str]] = {}  # A conversation stays with the fallback that it went to.
        for entry in sorted(entries, key=lambda entry: entry.number):
            ruled_out = {*predictable(self.journal, entry.sent), *passed_over.get(entry.follows, ())}
            if not (entry.sent and ruled_out >= self.catalog.chain(entry.name)):
                return False
            passed_over[entry.number] = ruled_out - {entry.result["model"]}
        return bool(entries)

    def count_invalid_reply(self, entry: JournalEntry) -> None:
        """Count a reply that was not accepted, unless it is only being replayed."""
        if self.journal.is_new(entry):
            self.tracker.measurements.append(Measurement("invalid_reply", entry.result["model"]))

    async def _ask_with_fallbacks(
        self, endpoints: list[ModelEndpoint], chat: Chat, writer: ReplyWriter | None, skipped: Sequence[str] = ()
    ) -> _Response:
        failures: list[ProviderError] = []
        for endpoint in endpoints:
            try:
                return await self._ask_raising_limit(endpoint, chat, writer, has_fallback=endpoint is not endpoints[-1])
            except ProviderError as error:
                failures.append(error)
                log.warning("model call failed", model=endpoint.name, trouble=error.kind, error=str(error))
        temporary = [error for error in failures if error.kind not in ("unusable", "too_long", "output_limit")]
        too_long = all(error.kind == "too_long" for error in failures)
        causes = [*(f"a rejected answer of model {name} ruled it out" for name in skipped), *map(str, failures)]
        raise CallFailed(
            Code.CONTEXT_EXCEEDED if too_long else Code.PROVIDER_ERROR,
            self.scrub("; then ".join(causes)),
            retryable=bool(temporary),
            after=min((error.after for error in temporary), key=lambda after: after or 0, default=None),
        )

    async def _ask_raising_limit(
        self, endpoint: ModelEndpoint, chat: Chat, writer: ReplyWriter | None, *, has_fallback: bool
    ) -> _Response:
        """Ask once more, with a higher default output limit, if a model proves to reason and runs out of tokens."""
        limit = endpoint.default_output_limit(chat.settings)
        response = await self._ask(endpoint, chat, writer, has_fallback=has_fallback)
        if chat.settings.max_output_tokens or not ran_out_while_reasoning(response.reply):
            return response
        endpoint.was_seen_reasoning = True
        if endpoint.default_output_limit(chat.settings) <= limit:
            return response
        await self.admission.settle(response.reservation, response.receipt)
        if writer:
            writer.discard()
        return await self._ask(endpoint, chat, writer, has_fallback=has_fallback)

    async def _ask(
        self, endpoint: ModelEndpoint, asked: Chat, writer: ReplyWriter | None, *, has_fallback: bool
    ) -> _Response:
        """Raises ProviderError once this model is not worth asking again."""
        chat = replace(asked, settings=endpoint.settings_for(asked.settings))
        # A default that was raised for reasoning gives way where it does not fit. A limit that a user chose does not.
        lowest_limit = asked.settings.max_output_tokens or endpoint.spec.max_output_tokens
        chat = context_window.fit(chat, endpoint.name, endpoint.pricing.context_window)
        failures: list[FailureKind] = []
        halved_limit = None
        while True:
            account, reservation = await self._reserve(endpoint, chat, lowest_limit, has_fallback=has_fallback)
            chat = account.chat
            began = time.monotonic()
            try:
                reply = await ask_traced(endpoint, chat, partial(writer.add, chat) if writer else None)
            except ProviderError as error:
                if writer:
                    writer.discard()
                failures.append(error.kind)
                self.tracker.measurements.append(Measurement("model_error", endpoint.name, outcome=error.kind))
                try_again = error.kind == "adjusted"
                if error.kind == "bad_sample":
                    try_again = failures.count("bad_sample") < _MAX_BAD_SAMPLES
                elif error.kind == "rate_limited":
                    try_again = await self.store.hold_back(endpoint.name, error.after) < _MAX_RATE_LIMITS
                elif error.kind == "too_long":
                    shortest = _with_output_limit(context_window.condense_all(chat), lowest_limit)
                    try_again = shortest != chat
                    chat = shortest
                elif error.kind == "output_limit":
                    limit = chat.settings.max_output_tokens or 0
                    try_again = limit > lowest_limit
                    halved_limit = max(lowest_limit, limit // 2)
                    chat = _with_output_limit(chat, halved_limit)
                await self.admission.settle(reservation, account.receipt_for_failure(reservation, error))
                if not try_again or len(failures) >= _MAX_REQUESTS:
                    raise
            else:
                receipt = account.receipt(reservation, reply, time.monotonic() - began)
                if receipt.usage and (window := endpoint.pricing.context_window):
                    used = receipt.usage.input_tokens / window
                    self.tracker.measurements.append(Measurement("context_use", endpoint.name, used))
                endpoint.highest_default_limit = halved_limit or endpoint.highest_default_limit
                # The journal holds the trimmed text, so a replay never depends on how reasoning is recognised.
                reply = replace(reply, text=without_reasoning(reply.text, chat))
                return _Response(account, reply, reservation, receipt)

    async def _reserve(
        self, endpoint: ModelEndpoint, chat: Chat, lowest_limit: int, *, has_fallback: bool
    ) -> tuple[RequestAccount, Reservation]:
        """Wait until the request is admitted. Its output limit is halved, down to `lowest_limit`, until it can be."""
        while True:
            account = RequestAccount(endpoint, chat)
            limit = chat.settings.max_output_tokens or 0
            try:
                reservation = account.reservation(self.admission, self.request, self.task_input)
                reservation = replace(reservation, may_shrink=limit > lowest_limit)
                await self.admission.admit(reservation, longest_hold=_WAIT_BEFORE_FALLBACK if has_fallback else None)
            except RateLimited as limited:
                message = f"model {endpoint.name} is rate limited for another {format_duration(limited.seconds)}"
                raise ProviderError("rate_limited", message, after=limited.seconds) from None
            except CallFailed as failure:
                if failure.code not in (Code.BUDGET_EXCEEDED, Code.LIMIT_TOO_SMALL) or limit <= lowest_limit:
                    raise
                chat = _with_output_limit(chat, max(lowest_limit, limit // 2))
            else:
                return account, reservation


def _with_output_limit(chat: Chat, tokens: int) -> Chat:
    return replace(chat, settings=chat.settings.model_copy(update={"max_output_tokens": tokens}))
