"""Random graphs, driven in random order through duplicated, late, lost and failed replies and changes of leader.

With an odd seed, the runs also pause at random points.
"""

import json
import os
import random
from collections import Counter
from dataclasses import replace
from functools import partial

import pytest

from rolemesh_orchestrator.engine import commands
from rolemesh_protocol import ids, jsonvalue
from rolemesh_protocol.inbox import events
from rolemesh_protocol.messages.result import Result
from rolemesh_protocol.messages.waits import Delegation, Question, Suspension, Wait
from rolemesh_protocol.runs.states import ENDED, encode_state
from tests.orchestrator.engine.random_meshes import Fails, answer, interpret, is_broken, random_mesh, work
from tests.orchestrator.engine.simulator import Simulator, error

BLOCKS = range(4)
SEEDS = int(os.environ.get("ENGINE_SEEDS", "30"))
"""In each block."""


class Storm:
    """Picks the next thing to happen at random."""

    def __init__(self, seed, share):
        self.rng = random.Random(seed)
        self.mesh = random_mesh(self.rng)
        self.world = Simulator(self.mesh)
        self.share = share
        self.told = []
        self.mishaps = Counter()
        self.results = Counter()
        self.effects = Counter()
        """For each step with an undo: how often its work was done, less how often it was undone."""
        self.seed = seed
        self.submit()

    def submit(self):
        if self.seed % 2:
            self.world.slice_is_over = lambda written: self.rng.random() < 0.4
        self.world.submit("main", self.seed)

    def blow(self, turns=100_000):
        world = self.world
        for _ in range(turns):
            moves = [
                *[world.deliver] * bool(world.inbox) * 3,
                *[lambda: world.offer(self.rng.choice(list(world.ready)))] * bool(world.ready) * 3,
                *[self.claim] * bool(world.offered) * 3,
                *[self.answer] * bool(world.running) * 3,
                *[self.decide] * bool(world.questions),
                *[partial(world.proceed, run_id) for run_id in (world.paused() if self.seed % 2 else ())],
            ]
            if not moves and not world.timers():
                return
            if moves:
                self.rng.choice([*moves, self.echo, self.take_over])()
            else:
                world.wait(min(world.timers()) - world.now)

    def claim(self):
        offer = self.rng.choice(list(self.world.offered))
        withdrawn = offer in self.world.asked[commands.WithdrawOffer]
        self.told.append(
            self.world.give_back(offer) if self.rng.random() < (0.7 if withdrawn else 0.1) else self.world.start(offer)
        )

    def answer(self):
        world = self.world
        request = self.rng.choice(list(world.running.values()))
        role, value, luck = request.receiver, self.payload(request), self.rng.random()
        if request.msg_id in world.asked[commands.StopAttempt] and luck < 0.6:
            event = world.reply(request, error(code="cancelled"))
        elif luck < 0.3 and self.mishaps[request.task_id] < 2:
            self.mishaps[request.task_id] += 1
            event = self.rng.choice(
                [
                    lambda: world.reply(request, error(retryable=True)),
                    lambda: world.lose(request, died=luck < 0.2, alone=luck < 0.1),
                    lambda: world.give_back(request.msg_id, "draining"),
                ]
            )()
            self.told.append(events.Replied(request.msg_id, role, "rev", Result("late")))
        elif is_broken(role, value, self.share):
            event = world.reply(request, error(retryable=luck < 0.6))
        elif interruption := self.interruption(request, value):
            event = world.reply(request, interruption)
        else:
            world.tell(events.Replied(request.msg_id, "impostor", "rev", Result("forged")))
            revised = bool((request.briefing or {}).get("feedback"))
            self.results[request.idempotency_key, revised] += 1
            if isinstance(value, dict) and "at" in value and not revised:
                self.effects[json.dumps(value, sort_keys=True)] += -1 if role == "undoer" else 1
            if role == "boss":
                value = [self.journal(request)[key].output for key in self.keys(request)]
            event = world.reply(request, answer(role, value, revised))
        self.told.append(event)

    def journal(self, request):
        return self.world.journals[request.idempotency_key]

    def keys(self, request):
        """Like a worker, a task that is started again after a failure waits anew."""
        first = 2 * (request.round or 0) + 100 * bool((request.briefing or {}).get("feedback"))
        return [first, first + 1]

    def interruption(self, request, value):
        """What keeps a role that delegates or asks from answering."""
        first, second = self.keys(request)
        waits = {
            "boss": [
                Wait(key=first, delegation=Delegation(role="a", input=[value])),
                Wait(key=second, delegation=Delegation(role="careful", input=[value])),
            ],
            "careful": [Wait(key=first, question=Question(kind="tool", question="May I?"))],
        }.get(request.receiver, [])
        journal = self.journal(request)
        if unsettled := tuple(wait for wait in waits if wait.key not in journal):
            return Suspension(waits=unsettled)
        return error() if any(journal[wait.key].error for wait in waits) else None

    def decide(self):
        question = self.rng.choice(list(self.world.questions.values()))
        given = {"step": work("person", question.arguments), "error": "by hand"}.get(question.kind)
        self.world.decide(question, "answered" if given else "approved", given)
        self.world.decide(question, "rejected")  # Too late.

    def payload(self, request):
        stored = self.world.store[request.run_id].values
        return jsonvalue.loads(stored[request.payload_ref]) if request.payload_ref else request.payload

    def echo(self):
        """An event comes again. It must change nothing."""
        if self.told:
            event = self.rng.choice(self.told)
            task = ids.task_of(event.offer)
            self.world.act(ids.run_of(task), lambda run: run.apply_pending_halt(task))
            stored = self.world.store[ids.run_of(task)]
            before = replace(stored, nodes=dict(stored.nodes), history=list(stored.history))
            self.world.tell(event)
            assert stored == before

    def take_over(self):
        for run_id, execution in self.world.loaded.items():
            in_memory = {path: encode_state(node.state) for path, node in execution.run.nodes.items()}
            assert in_memory == self.world.store[run_id].nodes
        self.world.forget()

    def expected(self):
        try:
            return interpret(self.mesh, "main", self.seed, self.share)
        except Fails:
            return Fails

    def check_at_rest(self):
        world = self.world
        assert not (world.ready or world.offered or world.running or world.inbox or world.questions)
        for run_id in world.store:
            statuses = world.statuses(run_id)
            assert world.head(run_id).status.ended
            assert set(statuses.values()) <= ENDED
            if statuses:
                assert statuses.keys() >= self.mesh["workflows"][world.head(run_id).workflow]["steps"].keys()
        assert set(self.results.values()) <= {1}

    def outcome(self, run_id="r"):
        self.blow()
        self.check_at_rest()
        return self.world.output(run_id) if self.world.head(run_id).status == "succeeded" else Fails


def storms(block, share):
    return (Storm(seed, share) for seed in range(block * SEEDS, (block + 1) * SEEDS))


@pytest.mark.parametrize("share", [0, 20])
@pytest.mark.parametrize("block", BLOCKS)
def test_a_run_gives_what_a_plain_interpreter_gives(block, share):
    for storm in storms(block, share):
        assert storm.outcome() == storm.expected(), storm.seed
        if storm.world.head().status == "failed" and storm.world.head().error.code not in (
            "too_many_failures",
            "no_quorum",
        ):
            assert storm.world.letters, storm.seed


@pytest.mark.parametrize("block", BLOCKS)
def test_a_cancelled_run_undoes_its_work_and_resumes_to_the_same_output(block):
    for storm in storms(block, share=0):
        storm.blow(storm.rng.randint(0, 60))
        if storm.world.head().status.ended:
            continue
        storm.world.cancel()
        assert storm.outcome() is Fails
        assert storm.world.head().status == "cancelled"
        steps = storm.mesh["workflows"]["main"]["steps"]
        undoable = {f"main.{name}" for name, step in steps.items() if "undo" in step and "role" in step}
        assert not [v for v, left in storm.effects.items() if left and json.loads(v)["at"] in undoable], storm.seed
        storm.world.resume()
        assert storm.outcome() == storm.expected(), storm.seed


@pytest.mark.parametrize("block", BLOCKS)
def test_redriving_every_dead_letter_gives_the_healthy_output(block):
    redriven = 0
    for storm in storms(block, share=20):
        # What a fallback answered is rightly kept, so it would differ from the healthy output.
        for step in (step for workflow in storm.mesh["workflows"].values() for step in workflow["steps"].values()):
            if step.get("on_error", "fail") != "fail":
                step["on_error"] = "continue"
            # So is what a pattern made of the answers that it had.
            if step.pop("vote", None) or step.pop("debate", None):
                step["role"] = "boss"
        storm.world = Simulator(storm.mesh)
        storm.submit()
        storm.outcome()
        if storm.world.letters:
            storm.share, redriven = 0, redriven + 1
            # A task that was stopped before it heard of its delegate's failure hears of it now, and may fail once.
            failures = [each for journal in storm.world.journals.values() for each in journal.values() if each.error]
            run_id = storm.world.resume(letters=list(storm.world.letters))
            storm.outcome(run_id)
            for _ in failures:
                if storm.world.letters:
                    run_id = storm.world.resume(run_id, letters=list(storm.world.letters))
                    storm.outcome(run_id)
            assert storm.outcome(run_id) == storm.expected(), storm.seed
            assert not storm.world.letters, storm.seed
    assert redriven
