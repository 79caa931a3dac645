"""One run cannot hold up the others, or stop every leader. The tests step the leader's loop on a real store."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count
from types import SimpleNamespace

import pytest

from rolemesh_broker.store.connection import Connection
from rolemesh_broker.store.leader.commit import Commit
from rolemesh_broker.store.leader.store import LeaderStore
from rolemesh_broker.store.worker.leases import OfferReport
from rolemesh_orchestrator.engine.execution import Execution
from rolemesh_orchestrator.service.batches import time_slice
from rolemesh_orchestrator.service.runs import cache
from rolemesh_protocol.bounds import KIB, MIB, SLICE_BYTES
from rolemesh_protocol.errors import Unavailable
from rolemesh_protocol.inbox import events
from rolemesh_protocol.messages.envelope import Envelope
from tests.orchestrator.service.leader.test_term import WORKER, Leader
from tests.support.cluster import Cluster, write_project
from tests.support.processes import until

MESH = """
name: bounded
roles: {work: {handler: "unused:work"}}
workflows:
  probe: {steps: {a: {value: 1}}}
  repeated: {steps: {a: {value: "{{ input }}{{ input }}"}}, output: 0}
  one: {steps: {a: {role: work}}}
  parent: {steps: {a: {workflow: probe}}}
  wide: {steps: {a: {role: work, for_each: "{{ input }}"}}}
  doubled: {steps: {a: {for_each: "{{ input }}", value: "{{ item * 2 }}"}}, output: "{{ steps.a.output }}"}
  impatient: {steps: {a: {role: work, for_each: "{{ input }}", queue_timeout: 10ms, on_error: continue}}}
  ask: {steps: {a: {role: work, for_each: "{{ input.questions }}", input: ["{{ input.document }}", "{{ item }}"]}}}
"""
ITEMS = list(range(150))


class Died(BaseException):
    """Stands for the end of the leader's process."""


class Mesh(Cluster):
    def take_over(self):
        """The leader dies where it is, and another begins a term."""
        if leader := getattr(self, "leader", None):
            leader.term.close()
        self.leader = Leader(self.mesh, self.connection, batch_seconds=600)  # Only time slices end a batch.
        self.leader.store.fields_per_read = 12  # A run with more fields counts as large.

    def step_until(self, condition):
        for _ in range(5000):
            self.step()
            if condition():
                return
        raise AssertionError("the condition never held")

    def step(self):
        """Make one batch. The leader's read is answered first, so no batch passes while an event is on its way."""
        self.post(events.CapacityChanged())
        self.leader.term.buffer.read_ahead()
        until(self.leader.term.buffer.has_events)
        self.leader.term.step()
        self.leader.store.wait_for_commit()

    def post(self, event):
        self.redis.xadd(self.keys.inbox, {"kind": event.kind, "body": event.encode()})

    def cancel(self, run):
        self.redis.sadd(self.keys.cancelling, run.id)
        self.post(events.Cancel(run_id=run.id))

    def tickets(self):
        return self.redis.hlen(self.keys.tickets + "work")

    def probe(self):
        run = self.client.submit("probe")
        self.step_until(lambda: run.status() == "succeeded")

    def deaths_until(self, condition):
        for deaths in range(8):
            try:
                self.step_until(condition)
            except Died:
                self.take_over()
            else:
                return deaths
        raise AssertionError("every leader died")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    file = write_project(tmp_path_factory.mktemp("bounded"), MESH)
    with (
        Mesh(file, store_config={"appendfsync": "no"}) as cluster,
        closing(Connection(cluster.store.url, "bounded")) as cluster.connection,
    ):
        yield cluster


@pytest.fixture
def mesh(cluster, monkeypatch):
    """A slice lasts for twenty looks at the clock."""
    ticks = count()
    monkeypatch.setattr(
        time_slice, "time", SimpleNamespace(monotonic=lambda: next(ticks) * time_slice.SLICE_SECONDS / 20)
    )
    cluster.redis.flushall()
    cluster.take_over()
    yield cluster
    cluster.leader.term.close()
    cluster.leader = None


def test_a_small_run_ends_while_a_large_one_is_started_loaded_and_cancelled(mesh):
    run = mesh.client.submit("wide", ITEMS)
    mesh.probe()
    assert 0 < mesh.tickets() < len(ITEMS)
    mesh.step_until(lambda: mesh.tickets() == len(ITEMS))
    mesh.cancel(run)
    mesh.take_over()
    mesh.probe()
    assert mesh.tickets() == len(ITEMS)
    mesh.take_over()  # The cancellation is still in the inbox, though later events have left it.
    mesh.step_until(lambda: mesh.tickets() < len(ITEMS))
    mesh.probe()
    assert mesh.tickets() and mesh.redis.sismember(mesh.keys.cancelling, run.id)
    mesh.take_over()
    mesh.leader.leases.exchange(WORKER)
    mesh.step_until(lambda: run.status() == "cancelled")
    assert not (mesh.leader.sent or mesh.tickets() or mesh.redis.exists(mesh.keys.cancelling))


def test_value_steps_go_on_over_batches_and_takeovers(mesh):
    run = mesh.client.submit("doubled", ITEMS)
    mesh.probe()
    assert not run.status().ended
    for fields in (100, 250):
        mesh.step_until(lambda least=fields: mesh.redis.hlen(mesh.keys.run + run.id) > least)
        mesh.take_over()
    mesh.step_until(lambda: run.status().ended)
    assert run.result() == [2 * item for item in ITEMS]


def test_many_timers_fire_and_a_large_fork_is_copied_over_batches_and_a_takeover(mesh):
    run = mesh.client.submit("impatient", ITEMS[:60])
    mesh.step_until(lambda: run.status() == "succeeded")
    assert mesh.client.status().dead_letters == 60
    mesh.post(events.Resume(run_id=run.id, tasks={f"{run.id}.1": events.Redrive()}, fork_id="fork"))
    mesh.step_until(lambda: mesh.redis.exists(mesh.keys.forking + "fork"))
    assert not mesh.redis.exists(mesh.keys.run + "fork")
    mesh.take_over()
    mesh.step_until(lambda: mesh.redis.exists(mesh.keys.run + "fork") and mesh.client.get("fork").status().ended)
    assert mesh.client.get("fork").result() == run.result()
    assert {*mesh.redis.hkeys(mesh.keys.run + run.id)} - {b"fingerprint"} <= {*mesh.redis.hkeys(mesh.keys.run + "fork")}
    assert (mesh.redis.ttl(mesh.keys.run + "fork"), mesh.redis.exists(mesh.keys.forking + "fork")) == (-1, 0)


def test_a_large_ended_run_that_is_deleted_while_it_is_read_stays_deleted(mesh):
    run = mesh.client.submit("doubled", ITEMS)
    mesh.step_until(lambda: run.status().ended)
    mesh.cancel(run)
    mesh.probe()
    mesh.redis.delete(mesh.keys.run + run.id)
    mesh.step_until(lambda: not mesh.redis.exists(mesh.keys.cancelling))
    assert not mesh.redis.exists(mesh.keys.run + run.id)


def test_many_copies_of_one_document_are_spread_over_commits(mesh, monkeypatch):
    sizes, words = [], Commit.words

    def measured(commit):
        sizes.append(sum(len(word) for word in words(commit) if isinstance(word, bytes)))
        return words(commit)

    monkeypatch.setattr(Commit, "words", measured)
    mesh.client.submit("ask", {"document": os.urandom(MIB // 2).hex(), "questions": ITEMS[:12]})
    mesh.step_until(lambda: mesh.tickets() == 12)
    assert max(sizes) < SLICE_BYTES + MIB + 100 * KIB


def test_a_large_reply_waits_unread_for_its_runs_turn(mesh):
    run = mesh.client.submit("wide", ITEMS[:30])
    mesh.step_until(lambda: mesh.tickets() == 30)
    mesh.leader.claim()
    request = Envelope.decode(mesh.leader.sent[0].envelope)
    answer = request.answer("response", 0, "r").encode(b'{"output":"%b"}' % (b"x" * 100 * KIB))
    mesh.leader.leases.exchange(WORKER, [OfferReport(request.msg_id, "replied", answer)])
    assert mesh.redis.xrevrange(mesh.keys.inbox, count=1)[0][1][b"offer"] == request.msg_id.encode()
    mesh.take_over()
    mesh.step_until(lambda: not mesh.redis.xlen(mesh.keys.inbox))
    assert [event.type for event in run.events(follow=False)].count("attempt_succeeded") == 1
    assert mesh.redis.hkeys(mesh.keys.large_bodies) == [b"count"]


def kill_leaders(monkeypatch, method, run_id, times=99):
    original, deaths = getattr(Execution, method), count(1)

    def fatal(execution, *args, **kwargs):
        if execution.run.id == run_id and next(deaths) <= times:
            raise Died
        return original(execution, *args, **kwargs)

    monkeypatch.setattr(Execution, method, fatal)


@pytest.mark.parametrize(
    ("workflow", "method"),
    [("one", "submitted"), ("one", "offer"), ("doubled", "proceed"), ("impatient", "advance")],
)
def test_a_job_that_two_leaders_in_a_row_die_on_fails_its_run_and_no_other(mesh, monkeypatch, workflow, method):
    mesh.take_over()
    mesh.leader.leases.exchange(WORKER)
    kill_leaders(monkeypatch, method, "fatal")
    others = mesh.client.submit_many("parent", range(3))
    run = mesh.client.submit(workflow, ITEMS[:40], id="fatal")
    others += mesh.client.submit_many("parent", range(3))
    assert mesh.deaths_until(lambda: run.status().ended and all(other.status().ended for other in others)) == 2
    assert run.info().error.code == "internal_error"
    assert "2 orchestrators in a row" in run.info().error.message
    assert {other.status() for other in others} == {"succeeded"}
    assert not mesh.redis.exists(mesh.keys.strikes)


def test_a_leader_that_loses_the_store_at_a_job_and_then_dies_at_it_fails_no_run(mesh, monkeypatch):
    def lose_the_store(*_):
        raise Unavailable("the store is away")

    mesh.take_over()
    run = mesh.client.submit("probe")
    with monkeypatch.context() as patch, pytest.raises(Unavailable):
        patch.setattr(Execution, "submitted", lose_the_store)
        mesh.step_until(lambda: run.status().ended)
    assert mesh.redis.exists(mesh.keys.strikes)
    mesh.leader.store.begin_term()  # An orchestrator tries this as soon as the store is back.
    mesh.take_over()
    kill_leaders(monkeypatch, "submitted", run.id, times=1)
    assert mesh.deaths_until(lambda: run.status().ended) == 1
    assert run.status() == "succeeded"


def test_the_stream_of_a_run_in_a_thread_ends_when_the_leader_gives_up_on_its_submission(mesh, monkeypatch):
    mesh.take_over()
    kill_leaders(monkeypatch, "submitted", "fatal")
    run = mesh.client.submit("probe", id="fatal", thread="chat")
    reader = ThreadPoolExecutor(1)
    streamed = reader.submit(lambda: [event.type for event in run.stream()])
    reader.shutdown(wait=False)
    until(lambda: any(count for _, count in mesh.redis.pubsub_numsub(mesh.keys.changed)))
    mesh.deaths_until(lambda: run.status().ended)
    assert streamed.result(20) == ["run_failed"]


def test_a_leader_that_took_no_notes_leaves_it_to_the_next_two(mesh, monkeypatch):
    kill_leaders(monkeypatch, "submitted", "parent~1")
    run = mesh.client.submit("parent", id="parent")
    assert mesh.deaths_until(lambda: run.status().ended) == 3
    assert "child run parent~1: at least 2 orchestrators in a row" in run.info().error.message


def test_a_run_whose_cancellation_kills_leaders_is_cancelled(mesh, monkeypatch):
    run = mesh.client.submit("one")
    mesh.step_until(mesh.tickets)
    kill_leaders(monkeypatch, "cancel", run.id)
    mesh.cancel(run)
    mesh.deaths_until(lambda: run.status().ended)
    assert (run.status(), mesh.tickets(), mesh.redis.exists(mesh.keys.cancelling)) == ("cancelled", 0, 0)


@pytest.mark.parametrize("items", [2, 40])
def test_a_run_that_kills_the_leaders_that_load_it_ends(mesh, monkeypatch, items):
    run = mesh.client.submit("wide", ITEMS[:items])
    mesh.step_until(lambda: mesh.tickets() == items)
    kill_leaders(monkeypatch, "_restore", run.id)
    mesh.cancel(run)
    mesh.take_over()
    mesh.deaths_until(lambda: run.status().ended)
    assert run.status() == "cancelled"
    mesh.probe()


def test_a_run_that_cannot_be_loaded_is_not_resumed_without_its_steps(mesh, monkeypatch):
    run = mesh.client.submit("wide", ITEMS[:40])
    mesh.step_until(lambda: mesh.tickets() == 40)
    mesh.cancel(run)
    mesh.step_until(lambda: run.status().ended)
    kill_leaders(monkeypatch, "_restore", run.id)
    mesh.post(events.Resume(run_id=run.id, request_id="asked"))
    mesh.deaths_until(lambda: mesh.redis.exists(mesh.keys.answer + "asked"))
    assert b"failed to get past" in mesh.redis.lpop(mesh.keys.answer + "asked")
    assert run.status() == "cancelled"


@pytest.mark.parametrize(("lost", "status"), [(4, "succeeded"), (5, "failed")])
def test_a_large_write_fails_its_run_only_when_the_store_is_lost_at_it_five_times(mesh, monkeypatch, lost, status):
    mesh.take_over()
    send, losses = LeaderStore.send, count(1)

    def lose_large_commits(store, commit, on_confirmed):
        if commit.size > MIB and next(losses) <= lost:
            raise Died
        send(store, commit, on_confirmed)

    monkeypatch.setattr(LeaderStore, "send", lose_large_commits)
    run = mesh.client.submit("repeated", "x" * (MIB * 2 // 3))
    assert mesh.deaths_until(lambda: run.status().ended) == lost
    assert run.status() == status
    assert not mesh.redis.exists(mesh.keys.strikes)


def test_leaders_that_die_once_on_each_job_or_lose_the_store_fail_no_run(mesh, monkeypatch):
    runs = mesh.client.submit_many("probe", range(4))
    mesh.take_over()
    send = LeaderStore.send

    def lose_the_store(*_):
        raise Unavailable("the store is away")

    for _ in range(4):
        monkeypatch.setattr(LeaderStore, "send", lose_the_store)
        with pytest.raises(Unavailable):
            mesh.step()
        monkeypatch.setattr(LeaderStore, "send", send)
        mesh.take_over()
    for run in runs:
        kill_leaders(monkeypatch, "submitted", run.id, times=1)
    assert mesh.deaths_until(lambda: all(run.status().ended for run in runs)) == 4
    assert {run.status() for run in runs} == {"succeeded"}


def test_a_run_that_cannot_be_stored_fails_alone(mesh, monkeypatch):
    encode = cache.encode_state
    monkeypatch.setattr(cache, "encode_state", lambda state: 1 / 0 if state.kind == "map" else encode(state))
    run = mesh.client.submit("doubled", [1])
    mesh.probe()
    assert "cannot be stored" in run.info().error.message
