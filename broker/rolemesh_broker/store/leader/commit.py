"""This module collects one batch of the leader's writes, which lua/leader/commit.lua applies atomically."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pydantic_core import to_json

from rolemesh_broker.store.keys import APPROVAL, DEFINITION, HEAD, NODE, VALUE, Keys, expiry_ms
from rolemesh_broker.store.limits import EncodedNeed
from rolemesh_broker.store.runs import turn_name
from rolemesh_broker.store.tenants import DEFAULTS, encode_defaults
from rolemesh_broker.store.usage import encode_payer
from rolemesh_protocol import ids, jsonvalue
from rolemesh_protocol.bounds import MAX_INVALID_MESSAGES, MAX_TRIGGERED_RUNS, MAX_WEBHOOK_EVENTS
from rolemesh_protocol.dispatch.tickets import TICKET, Ticket
from rolemesh_protocol.inbox.events import Cancel, ChildEnded, ControlResponse, PostedEvent
from rolemesh_protocol.mesh.model import TenantSettings
from rolemesh_protocol.messages.result import Usage
from rolemesh_protocol.messages.waits import Approval, Settlement
from rolemesh_protocol.packing import PACKED_BYTES, Packer
from rolemesh_protocol.runs.exposed import ExposedWorkflow
from rolemesh_protocol.runs.records import BreakerState, Catalogue, DeadLetter, RunHead, RunStatus
from rolemesh_protocol.runs.role_activity import MINUTES_KEPT, ActivityMeasure, Backoff, BackoffGroup
from rolemesh_protocol.runs.schedules import ScheduleState
from rolemesh_protocol.tenants import thread_key
from rolemesh_protocol.usage import REPORTED

_CHUNK = 2000
"""The most arguments in one command. Lua's unpack fails near 8,000. It is even, so a field stays with its value."""

_ANSWER_SECONDS = 120
_FORKING_SECONDS = 3600


class Commit:
    """A Commit collects the writes of one batch. Nothing reaches Redis until `LeaderStore` sends it."""

    def __init__(self, keys: Keys) -> None:
        self._keys = keys
        self._words: list[Any] = []
        self._ended: list[str] = []
        self._changed: list[str] = []
        self._offers: defaultdict[str, list[Any]] = defaultdict(list)
        self._messages: defaultdict[str, list[bytes]] = defaultdict(list)
        self._packers: defaultdict[str, Packer] = defaultdict(Packer)
        self._continuations: list[tuple[str, str, str, bytes]] = []
        self.changes_threads = False
        """Whether the commit adds a run, a question or a handover to any thread."""
        self.size = 0
        """The bytes of users' data so far. The leader counts values and envelopes itself, as it adds them last."""

    def __bool__(self) -> bool:
        return bool(self._words or self._offers)

    def words(self) -> list[Any]:
        """Return the script's arguments: each operation as its length, followed by its words."""
        for root, packer in self._packers.items():
            self._save_pieces(root, packer)
        for role, fields in self._offers.items():
            self._add_many("HSET", self._keys.offers + role, fields)
        for role, messages in self._messages.items():
            self._add_many("publish", role, messages)
        for continuation in self._continuations:
            self._add("continue", *continuation)
        for channel, run_ids in ((self._keys.changed, self._changed), (self._keys.ended, self._ended)):
            if run_ids:
                self._add("PUBLISH", channel, "\n".join(run_ids))
        for pending in (self._packers, self._offers, self._messages, self._continuations, self._changed, self._ended):
            pending.clear()
        return self._words

    def _add(self, *words: Any) -> None:
        self._words.append(len(words))
        self._words += words

    def _counted(self, data: bytes) -> bytes:
        self.size += len(data)
        return data

    def _packed(self, run_id: str, value: bytes) -> bytes:
        return value if len(value) < PACKED_BYTES else self._packers[ids.root_of(run_id)].pack(value)

    def _save_pieces(self, root_id: str, packer: Packer) -> None:
        self._add_many("HSET", self._keys.pieces + root_id, [word for each in packer.pieces.items() for word in each])

    def _add_many(self, command: str, key: str, words: Sequence[Any]) -> None:
        for start in range(0, len(words), _CHUNK):
            chunk = words[start : start + _CHUNK]
            self._words += (len(chunk) + 2, command, key)
            self._words += chunk

    # The inbox.

    def consume_through(self, stream: str, position: str) -> None:
        """Remove the stream's entries up to and including this one."""
        milliseconds, _, sequence = position.partition("-")
        self._add("XTRIM", stream, "MINID", f"{milliseconds}-{int(sequence) + 1}")

    def consume(self, stream: str, positions: Sequence[str]) -> None:
        self._add_many("XDEL", stream, positions)

    def delete_large_body(self, body_id: bytes) -> None:
        self._add("HDEL", self._keys.large_bodies, body_id)

    def post(self, event: PostedEvent) -> None:
        if isinstance(event, Cancel) and not event.gently:
            self._add("SADD", self._keys.cancelling, event.run_id)
        owner = ("run", event.parent.run_id) if isinstance(event, ChildEnded) else ()
        self._add("post", event.kind, self._counted(event.encode()), *owner)

    def clear_strikes(self, job: str) -> None:
        self._add("HDEL", self._keys.strikes, job)

    def cancellation_seen(self, run_id: str) -> None:
        self._add("SREM", self._keys.cancelling, run_id)

    def answer(self, request_id: str, answer: ControlResponse) -> None:
        self._add("RPUSH", self._keys.answer + request_id, answer.model_dump_json())
        self._add("EXPIRE", self._keys.answer + request_id, _ANSWER_SECONDS)

    # Runs.

    def save_run(
        self,
        head: RunHead,
        nodes: Mapping[str, bytes | None],
        values: Iterable[tuple[str, bytes]],
        history: Sequence[bytes],
    ) -> None:
        """A node given as None is deleted."""
        key = self._keys.run + head.id
        fields: list[Any] = [HEAD, head.encode()]
        for path, state in nodes.items():
            if state is not None:
                fields += (NODE + path, state)
        for digest, data in values:
            fields += (VALUE + digest, self._packed(head.id, data))
        self._add_many("HSET", key, fields)
        if None in nodes.values():
            self._add_many("HDEL", key, [NODE + path for path, state in nodes.items() if state is None])
        self._add_many("RPUSH", self._keys.history + head.id, history)
        if history or head.status.ended:
            self._changed.append(head.id)
        if head.status.ended:
            self._ended.append(head.id)

    def save_fork_part(self, fork_id: str, nodes: Mapping[str, bytes], values: Mapping[str, bytes]) -> None:
        """Write part of a large fork to a temporary key. Readers see it only after `finish_fork`."""
        key = self._keys.forking + fork_id
        packed = {digest: self._packed(fork_id, data) for digest, data in values.items()}
        for prefix, fields in ((NODE, nodes), (VALUE, packed)):
            self._add_many("HSET", key, [word for name in fields for word in (prefix + name, fields[name])])
        self.size += sum(map(len, values.values()))
        self._add("EXPIRE", key, _FORKING_SECONDS)
        if fork_id in self._packers:  # A child's pieces go to its root, and last as long as that does.
            self._save_pieces(fork_id, self._packers.pop(fork_id))
            self._add("EXPIRE", self._keys.pieces + fork_id, _FORKING_SECONDS)

    def finish_fork(self, fork_id: str) -> None:
        self._add("RENAME", self._keys.forking + fork_id, self._keys.run + fork_id)
        self._add("PERSIST", self._keys.run + fork_id)
        self._add("PERSIST", self._keys.pieces + fork_id)

    def discard_fork(self, fork_id: str) -> None:
        self._add("discard_fork", fork_id)

    def index_run(self, head: RunHead, was: RunStatus | None) -> None:
        """List the run under its status. `was` is its stored status, or None for a run that is not yet listed."""
        keys = self._keys
        if head.depth:
            if was is None:
                self._add("SADD", keys.children + ids.root_of(head.id), head.id)
            return
        if was is None:
            self._add("ZADD", keys.runs, head.submitted_at, head.id)
        elif was is not head.status:
            self._add("ZREM", keys.runs_in + was, head.id)
        self._add("list_by_status", head.status.value, head.id, head.submitted_at)
        if head.status.ended:
            self._add("ZADD", keys.expiry, "GT", head.ended_at, head.id)
        elif was and was.ended:
            self._add("ZREM", keys.expiry, head.id)

    def save_definition(self, run_ids: Sequence[str], digest: str, definition: bytes) -> None:
        """Store the definition that these runs start with, and keep it for as long as any of them is stored."""
        self._add("HSETNX", self._keys.definitions, digest, definition)
        self._add("HINCRBY", self._keys.definition_uses, digest, len(run_ids))
        for run_id in run_ids:
            self._add("HSET", self._keys.run + run_id, DEFINITION, digest)

    def trigger(self, head: RunHead, values: Mapping[str, bytes], max_backlog: int, retention: float) -> None:
        """Submit a run that an event or a schedule triggers. If a limit refuses the run, it becomes a dead letter."""
        fields = [word for digest, data in values.items() for word in (VALUE + digest, self._counted(data))]
        limits = (max_backlog, MAX_TRIGGERED_RUNS, round(retention * 1000))
        self._add("trigger", head.id, head.workflow, head.origin or "", *limits, HEAD, head.encode(), *fields)

    def save_schedule(self, state: ScheduleState) -> None:
        self._add("HSET", self._keys.schedules, state.id, state.model_dump_json())

    def replace_schedules(self, states: Iterable[ScheduleState]) -> None:
        self._add("DEL", self._keys.schedules)
        for state in states:
            self.save_schedule(state)

    def set_timer(self, run_id: str, at: float | None) -> None:
        if at is None:
            self._add("ZREM", self._keys.timers, run_id)
        else:
            self._add("ZADD", self._keys.timers, at, run_id)

    # Tickets, offers and leases.

    def save_tickets(self, role: str, tickets: Mapping[str, Ticket | None]) -> None:
        """A ticket given as None is deleted."""
        key = self._keys.tickets + role
        fields: list[Any] = []
        for task, ticket in tickets.items():
            if ticket is not None:
                fields += (task, TICKET.serializer.to_json(ticket, exclude_defaults=True))
        self._add("SADD", self._keys.ticket_roles, role)
        self._add_many("HSET", key, fields)
        self._add_many("HDEL", key, [task for task, ticket in tickets.items() if ticket is None])

    def offer(
        self, role: str, offer: str, expires: float | None, needs: list[EncodedNeed], *, sent: float, undo: bool = False
    ) -> None:
        """Open an offer. `sent` is its envelope's timestamp, as an envelope from before a failover may have its id."""
        conditions: dict[str, Any] = {"sent": repr(float(sent))}
        if needs:
            conditions["needs"] = needs
        if undo:
            conditions["undo"] = True
        if expires is not None:
            conditions["expires"] = expires * 1000
        self._offers[role] += (offer, to_json(conditions))

    def publish(self, role: str, message: bytes) -> None:
        """Put the message for one of this commit's offers on the role's queue in Redis."""
        self._messages[role].append(message)

    def continue_warm(self, role: str, offer: str, channel: str, envelope: bytes) -> None:
        """Send one of this commit's offers to the worker that has its handler, or withdraw it if that one is gone."""
        self._continuations.append((role, offer, channel, envelope))

    def withdraw(self, role: str, offer: str) -> None:
        self._add("withdraw", role, offer)

    def stop(self, worker: str, offer: str) -> None:
        self._add("stop", worker, offer)

    def revoke(self, worker: str, offer: str) -> None:
        self._add("revoke", worker, offer)

    # Dead letters.

    def save_dead_letter(self, letter: DeadLetter) -> None:
        keys = self._keys
        self._add("HSET", keys.dead_letters, letter.id, self._counted(jsonvalue.dumps(letter.model_dump())))
        self._add("ZADD", keys.dead_letter_index, letter.at, letter.id)
        self._add("ZADD", keys.dead_letters_of_role + (letter.role or ""), letter.at, letter.id)
        if letter.run_id:
            self._add("SADD", keys.dead_letters_of_run + ids.root_of(letter.run_id), letter.id)
        else:
            self._add("HSET", keys.invalid_messages, letter.id, letter.role or "")
            self._add("ZADD", keys.invalid_message_index, letter.at, letter.id)
            self._add("trim_invalid_messages", MAX_INVALID_MESSAGES)

    def close_dead_letter(self, task: str, role: str, now: float) -> None:
        """Close a task's dead letter, and restart its run's retention."""
        keys = self._keys
        root = ids.root_of(ids.run_of(task))
        self._add("HDEL", keys.dead_letters, task)
        self._add("ZREM", keys.dead_letter_index, task)
        self._add("ZREM", keys.dead_letters_of_role + role, task)
        self._add("SREM", keys.dead_letters_of_run + root, task)
        self._add("ZADD", keys.expiry, "XX", now, root)

    def close_invalid_message(self, letter: str) -> None:
        self._add("close_invalid_message", letter)

    # Approvals, threads and webhooks.

    def save_approval(self, approval: Approval) -> None:
        stored = self._counted(jsonvalue.dumps(approval.model_dump()))
        self._add("HSET", self._keys.run + approval.run_id, APPROVAL + approval.id, stored)
        if approval.kind == "user":
            self._index_question(approval)
        elif approval.status == "pending":
            self._add("ZADD", self._keys.approvals, approval.asked_at, approval.id)
        else:
            self._add("ZREM", self._keys.approvals, approval.id)

    def _index_question(self, question: Approval) -> None:
        """A question for the user is listed under its thread, and not for staff."""
        if question.thread:
            thread = thread_key(question.tenant, question.thread)
            if question.status == "pending":
                self.changes_threads = True
                self._add("open_question", thread, question.id)
            else:
                self._add("ZREM", self._keys.questions + thread, question.id)

    def settle_wait(self, run_id: str, journal: str, key: int, settlement: Settlement) -> None:
        """Record how the wait of journal entry number `key` ended."""
        stored = self._counted(jsonvalue.dumps(settlement.model_dump()))
        if len(stored) >= PACKED_BYTES:  # A journal's pieces are those of its owner.
            self._add("own_journal", journal, ids.root_of(run_id))
        self._add("HSET", self._keys.journal + journal, f"s:{key}", self._packed(run_id, stored))

    def join_thread(self, thread: str, run_id: str, *, has_started: bool = False) -> None:
        """Queue the run in its thread. Unless it has started, it gets FirstInThread when it comes to the front."""
        self.changes_threads = True
        if has_started:
            self._add("RPUSH", self._keys.thread + thread, run_id)
        else:
            self._add("join_thread", thread, run_id)

    def leave_thread(self, thread: str, run_id: str) -> None:
        self._add("leave_thread", thread, run_id)

    def add_turn(self, thread: str, head: RunHead, turn: bytes, kept: int, seconds: float) -> None:
        """Add the run's turn to its thread. A run that succeeds again after a redrive replaces its turn."""
        self._add("add_turn", thread, turn_name(head), turn, kept, expiry_ms(seconds))

    def set_handover(self, thread: str, reason: str | None, seconds: float) -> None:
        """Hand the thread over to a person for this reason, or give it back to the agents if the reason is None."""
        if reason is None:
            self._add("DEL", self._keys.handover + thread)
        else:
            self.changes_threads = True
            self._add("SET", self._keys.handover + thread, reason, "PX", expiry_ms(seconds))

    def extend_handover(self, thread: str, seconds: float) -> None:
        """Extend the thread's handover to a person, if there is one."""
        self._add("PEXPIRE", self._keys.handover + thread, expiry_ms(seconds))

    def add_webhook_event(self, webhook: str, event: bytes) -> None:
        self._add("XADD", self._keys.outbox + webhook, "MAXLEN", "~", MAX_WEBHOOK_EVENTS, "*", "body", event)

    def remove_webhook_event(self, webhook: str, position: str) -> None:
        self._add("XDEL", self._keys.outbox + webhook, position)

    def set_webhooks(self, names: Iterable[str], seconds: float) -> None:
        """Set the mesh's webhooks. The outbox of a removed webhook is kept for `seconds`, in case it is added again."""
        self._add("set_webhooks", expiry_ms(seconds), *names)

    # Usage, cached results and roles.

    def charge(self, run_id: str, role: str, usage: Usage, scopes: Sequence[str]) -> None:
        for name, amount in usage.model_dump(exclude_none=True).items():
            self._add("HINCRBYFLOAT", self._keys.usage + role, name, amount)
        for scope in scopes:
            for name, amount in (("tokens", usage.tokens), ("usd", usage.usd or 0)):
                self._add("HINCRBYFLOAT", self._keys.budget + ids.root_of(run_id), f"{scope} {name}", amount)

    def count_reported_usage(self, head: RunHead, role: str, usage: Usage) -> None:
        """Count a handler's own usage. A model call is counted by the script that settles it."""
        payer = jsonvalue.dumps(encode_payer(head.tenant, head.workflow, role, REPORTED))
        self._add("SADD", self._keys.reporting_roles, role)
        self._add("count_usage", payer, usage.model_dump_json(exclude_none=True))

    def cache(self, key: str, result: bytes, now: float, thread_tag: str, seconds: float) -> None:
        entry = self._counted(b"%.3f,%b %b" % (now, thread_tag.encode(), result))
        self._add("SET", self._keys.cache + key, entry, "PX", expiry_ms(seconds))

    def set_breaker(self, role: str, state: BreakerState | None) -> None:
        if state is None:
            self._add("HDEL", self._keys.breakers, role)
        else:
            self._add("HSET", self._keys.breakers, role, state.model_dump_json())

    def save_backoffs(self, backoffs: Mapping[str, Backoff | None], groups: Mapping[str, list[BackoffGroup]]) -> None:
        """A backoff given as None is deleted. `groups` replaces the counts of the roles that it names."""
        self._change_hash(self._keys.backoffs, {key: to_json(each) if each else None for key, each in backoffs.items()})
        encoded = {role: to_json(own) if own else None for role, own in groups.items()}
        self._change_hash(self._keys.role_backoffs, encoded)

    def _change_hash(self, key: str, fields: Mapping[str, bytes | None]) -> None:
        self._add_many("HSET", key, [word for name, value in fields.items() if value for word in (name, value)])
        self._add_many("HDEL", key, [name for name, value in fields.items() if value is None])

    def add_activity(
        self, minute: int, peaks: Mapping[str, int], attempts: Mapping[tuple[str, ActivityMeasure], int]
    ) -> None:
        """Set these roles' largest backlogs of the minute, and add to its counts of attempts."""
        key = f"{self._keys.activity}{minute}"
        self._add_many("HSET", key, [word for role, size in peaks.items() for word in (f"backlog {role}", size)])
        for (role, measure), count in attempts.items():
            self._add("HINCRBY", key, f"{measure} {role}", count)
        self._add("EXPIRE", key, MINUTES_KEPT * 60)

    def set_demand(self, role: str, was: int, size: int) -> None:
        if was and not size:
            self._add("UNLINK", self._keys.demand + role)
        else:
            self._add_many("SADD", self._keys.demand + role, range(was, size))
            self._add_many("SREM", self._keys.demand + role, range(size, was))

    def set_database(self, *, exists: bool, archive_url: str | None) -> None:
        """Tell clients and workers whether the leader has a history database. Its URL is never stored."""
        if exists:
            self._add("SET", self._keys.database, archive_url or "")
        else:
            self._add("DEL", self._keys.database)

    def set_tenant_defaults(self, settings: TenantSettings) -> None:
        self._add("HSET", self._keys.tenants, DEFAULTS, encode_defaults(settings))

    def set_backpressure(self, reason: str | None) -> None:
        if reason:
            self._add("SET", self._keys.backpressure, reason)
        else:
            self._add("DEL", self._keys.backpressure)

    def set_exposed(self, workflows: list[ExposedWorkflow]) -> None:
        self._add("SET", self._keys.exposed, jsonvalue.dumps([workflow.model_dump() for workflow in workflows]))

    def set_catalogue(self, catalogue: Catalogue) -> None:
        self._add("SET", self._keys.catalogue, catalogue.model_dump_json())
