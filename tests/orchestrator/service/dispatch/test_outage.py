"""These tests simulate a provider's outage for the engine, dispatcher and breaker. One uses real processes."""

from collections import Counter
from textwrap import dedent

import pytest

from rolemesh_orchestrator.engine import commands
from rolemesh_orchestrator.service.dispatch.breaker import CircuitBreaker
from rolemesh_orchestrator.service.dispatch.dispatcher import Dispatcher
from rolemesh_protocol.messages.waits import Question, Suspension, Wait
from rolemesh_protocol.runs.records import WorkerInfo
from tests.orchestrator.engine.simulator import Simulator, error
from tests.support.cluster import Cluster, write_project
from tests.support.provider import Provider, broken, in_turn, silent
from tests.support.provider import error as http_error

OUTAGE = error("answered 500", code="provider_error", retryable=True)
BUG = error("KeyError", retryable=True)
HOUR = 3600

MESH = """
name: outage
roles:
  work: {handler: "x:y", breaker: BREAKER}
  spare: {handler: "x:y"}
workflows:
  plain: {steps: {s: {role: work}}}
  once: {steps: {s: {role: work, retries: 0}}}
  lenient: {steps: {s: {role: work, on_error: continue}}}
  urgent: {deadline: 10m, steps: {s: {role: work}}}
  impatient: {steps: {s: {role: work, queue_timeout: 5m}}}
  backed: {steps: {s: {role: work, on_error: {role: spare}}}}
  parent: {steps: {s: {workflow: plain, on_error: {use: sorry}}}}
"""


class Simulation(Simulator):
    """One role with eight slots, whose attempts end in the second in which they start unless `answer` gives None."""

    def __init__(self, breaker="{}"):
        super().__init__(dedent(MESH).replace("BREAKER", breaker))
        self.began = self.now
        self.breaker = CircuitBreaker(self.mesh.roles["work"].breaker)
        self.dispatcher = Dispatcher({}, {"work": self.breaker}, None)
        worker = {"id": "w", "host": "h", "pid": 1, "started_at": 0, "capacity": 8, "revision": ""}
        self.dispatcher.set_workers([WorkerInfo(role=role, **worker) for role in self.mesh.roles], frozenset())
        self.tickets = {}

    def run(self, run_id="r"):
        execution = super().run(run_id)
        execution.run.held_roles = frozenset(["work"] if self.breaker.holds_through_outage(self.now) else [])
        return execution

    def carry_out(self, command, execution):
        super().carry_out(command, execution)
        match command:
            case commands.Enqueue(ticket):
                self.tickets[ticket.task] = ticket
                self.dispatcher.add(ticket)
            case commands.Dequeue(task):
                self.dispatcher.remove(self.tickets[task], self.now)
            case commands.ReportAttempt("work", first, outcome, task, waits):
                self.breaker.record(outcome, first=first, now=self.now, task=task, waits=waits)

    def submit_many(self, workflow, count):
        runs = [f"{workflow}{number}" for number in range(count)]
        for run_id in runs:
            self.submit(workflow, run_id, run_id)
        return runs

    def play_until(self, second, answer, step=5):
        while self.now < self.began + second:
            while self.inbox:
                self.deliver()
            for request in list(self.running.values()):
                self._answer(request, answer)
            while chosen := self.dispatcher.choose(self.now):
                requests = [self.offer(ticket.task) for ticket in chosen]
                for request in requests:
                    self.start(request.msg_id)
                    self._answer(request, answer)
            self.now += step
            for run_id in list(self.store):
                if (timer := self.run(run_id).run.next_timer()) and timer[0] <= self.now:
                    self.act(run_id, lambda run: run.advance(self.now))

    def _answer(self, request, answer):
        outcome = "spare" if request.receiver == "spare" else answer(request) if callable(answer) else answer
        if outcome is not None:
            self.dispatcher.remove(self.tickets[request.task_id], self.now)
            self.reply(request, outcome)

    def endings(self, runs):
        heads = map(self.head, runs)
        return {head.error.code if head.error else str(head.status) if head.status.ended else "held" for head in heads}


@pytest.mark.parametrize("workflow", ["plain", "lenient"])
def test_an_outage_of_nearly_an_hour_fails_no_run(workflow):
    mesh = Simulation()
    runs = mesh.submit_many(workflow, 20)
    mesh.play_until(HOUR - 60, OUTAGE, step=20)
    assert mesh.endings(runs) == {"held"}
    mesh.play_until(HOUR, "answer")
    assert [mesh.output(run) for run in runs] == [{"s": "answer"}] * 20


def test_with_no_retries_an_outage_fails_only_the_tasks_that_opened_the_breaker():
    mesh = Simulation()
    runs = mesh.submit_many("once", 30)
    mesh.play_until(300, OUTAGE)
    mesh.play_until(320, "answer")
    assert Counter(mesh.head(run).status for run in runs) == {"failed": 10, "succeeded": 20}


@pytest.mark.parametrize(
    ("breaker", "failure", "hold"),
    [("{}", OUTAGE, HOUR), ("{}", BUG, 120), ("{max_hold: 5m}", OUTAGE, 300), ("{max_hold: 10m}", BUG, 600)],
)
def test_the_hold_ends_and_so_do_the_runs(breaker, failure, hold):
    mesh = Simulation(breaker)
    runs = mesh.submit_many("plain", 30)
    mesh.play_until(hold - 20, failure, step=hold / 20)
    assert "held" in mesh.endings(runs)
    mesh.play_until(hold + 30, failure)
    assert mesh.endings(runs) == {failure.code}


@pytest.mark.parametrize(
    ("workflow", "second", "ending"),
    [("urgent", 600, "deadline_exceeded"), ("impatient", 300, "queue_timeout")],
)
def test_deadlines_and_queue_timeouts_apply_in_an_outage_even_to_probes(workflow, second, ending):
    mesh = Simulation()
    runs = mesh.submit_many(workflow, 12)
    mesh.play_until(second - 10, OUTAGE)
    assert mesh.endings(runs) == {"held"}
    mesh.play_until(second + 80, OUTAGE)
    assert mesh.endings(runs) == {ending}


@pytest.mark.parametrize(("workflow", "output"), [("backed", "spare"), ("parent", "sorry")])
def test_a_task_with_a_fallback_does_not_wait_out_an_outage(workflow, output):
    mesh = Simulation()
    held, backed = mesh.submit_many("plain", 15), mesh.submit_many(workflow, 40)
    mesh.play_until(150, OUTAGE)
    assert [mesh.output(run) for run in backed] == [{"s": output}] * 40
    assert mesh.endings(held) == {"held"}


def test_attempts_that_began_before_an_outage_do_not_end_the_hold():
    mesh = Simulation()
    slow, runs = mesh.submit_many("once", 6), mesh.submit_many("plain", 30)

    def answer(request):
        if request.run_id not in slow:
            return OUTAGE
        return "answer" if mesh.now > mesh.began + 20 * (1 + slow.index(request.run_id)) else None

    mesh.play_until(200, answer)
    assert (mesh.endings(slow), mesh.endings(runs)) == ({"succeeded"}, {"held"})
    assert mesh.breaker.state.opened_at == mesh.began


def test_rows_that_the_provider_always_fails_on_hold_up_no_others_and_end():
    mesh = Simulation()
    bad, good = mesh.submit_many("plain", 15), mesh.submit_many("urgent", 15)
    mesh.play_until(30, lambda request: OUTAGE if request.run_id in bad else "answer")
    assert (mesh.endings(bad), mesh.endings(good)) == ({"provider_error"}, {"succeeded"})


def test_one_bad_row_in_an_outage_does_not_end_the_hold():
    mesh = Simulation()
    runs = mesh.submit_many("plain", 60)
    mesh.play_until(400, lambda request: BUG if request.run_id == runs[-1] else OUTAGE)
    assert mesh.endings(runs) == {"held"}


ASKS = Suspension(waits=(Wait(key=1, question=Question(kind="tool", question="May I?")),))


@pytest.mark.parametrize("afterwards", [BUG, error("no such key"), ASKS])
def test_the_hold_ends_with_the_outage_though_no_task_succeeds(afterwards):
    mesh = Simulation()
    mesh.submit_many("plain", 40)
    mesh.play_until(200, OUTAGE)
    assert len(mesh.ready) > 30
    mesh.play_until(240, afterwards)
    assert not mesh.ready


def test_a_new_leader_goes_on_holding_through_an_outage():
    mesh = Simulation()
    mesh.submit_many("plain", 12)
    mesh.play_until(200, OUTAGE)
    assert CircuitBreaker(mesh.mesh.roles["work"].breaker, mesh.breaker.state).allows(mesh.now) == "probe"


REAL = """
name: outage
models:
  chat: {model: scripted, base_url: "URL", timeout: 1s}
roles:
  asker: {handler: roles:ask, delegates: [asker], retries: 1, backoff: 10ms, breaker: {failures: 1}}
workflows:
  ask: {steps: {s: {role: asker}}, output: "{{ steps.s.output }}"}
"""

ROLES = """
async def ask(question, ctx):
    return await ctx.delegate("asker", "directly") if question == "by a delegate" else await ctx.ask("chat", question)
"""


@pytest.mark.slow
def test_failed_probes_use_no_retries_whatever_the_kind_of_outage(tmp_path):
    """Two tasks with one retry each would not survive three failed requests."""
    script = in_turn(http_error(500), silent(), broken(), http_error(529), "Back.")
    with (
        Provider(script) as provider,
        Cluster(write_project(tmp_path, REAL.replace("URL", provider.url), roles=ROLES)) as mesh,
    ):
        mesh.up()
        runs = mesh.client.submit_many("ask", ["directly", "by a delegate"])
        assert [run.result(60) for run in runs] == ["Back."] * 2
        assert len(provider.requests) >= 6
