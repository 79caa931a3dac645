"""No write runs twice, however retries, kills, resumes, redrives and edits of prompts and the blackboard interleave."""

import random
import time
from contextlib import suppress

import pytest

from rolemesh import Conflict, NotFound
from tests.agents.calls.refund_project import Project, refunding
from tests.support.cluster import Cluster
from tests.support.provider import Provider, error

ROLES = ["lead", "payer", "booker", "clerk"]
REFUNDS = ["booker", "clerk", "lead", "payer", "rest"]


class Operator:
    """Does at random what people and machines do to a mesh. It never says yes to a repeated write."""

    def __init__(self, seed, project, client, replace_worker):
        self.random, self.project, self.client = random.Random(seed), project, client
        self.replace_worker = replace_worker
        faults = random.Random(seed)
        project.model.fault = lambda name, done: faults.choice([error(500)] * 3 + [error(400)] + [None] * 20)
        self.runs = client.submit_many("lead", [f"Order {number}." for number in range(8)])

    def disturb(self):
        actions = (
            [self.decide] * 4 + [self.send_back] * 4 + [self.kill, self.edit_prompt, self.edit_prompt, self.cancel]
        )
        self.random.choice(actions)()

    def kill(self):
        self.replace_worker(self.random.choice(ROLES))

    def edit_prompt(self):
        role, words = self.random.choice(ROLES), f"Do the work, and be brief about it ({self.random.random()})."
        if role == "clerk":
            self.project.set_handler_prompt(words)
        else:
            self.project.edit(role, prompt=f"{role}: {words}")
            self.replace_worker(role)

    def cancel(self):
        self.random.choice(self.runs).cancel()

    def decide(self, share=0.5):
        """Approving `confirm` lets a step edit the blackboard."""
        for run in self.runs:
            for asked in self.client.approvals(run=run.id) if self.random.random() < share else ():
                acted = asked.kind == "outcome_unknown" and asked.arguments.get("order") in self.project.refunds(run)
                with suppress(Conflict):  # The run has just been stopped.
                    self.client.answer(asked.id, "refunded") if acted else self.client.approve(asked.id)

    def send_back(self):
        letters = {letter.run_id: letter.id for letter in self.client.dead_letters()}
        for run in self.runs:
            if run.status() in ("failed", "cancelled"):
                with suppress(NotFound):
                    redriving = run.id in letters and self.random.random() < 0.5
                    self.client.redrive(letters[run.id]) if redriving else run.resume()

    def check(self, steps, pause):
        for _ in range(steps):
            self.disturb()
            time.sleep(self.random.uniform(0, pause))
            self.assert_no_repeat()
        self.project.model.fault = lambda name, done: None
        while any(run.status() != "succeeded" for run in self.runs):
            self.decide(share=1)
            self.send_back()
            time.sleep(0.05)
            self.assert_no_repeat()
        assert [self.project.refunds(run) for run in self.runs] == [REFUNDS] * len(self.runs)

    def assert_no_repeat(self):
        for refunds in map(self.project.refunds, self.runs):
            assert len(refunds) == len(set(refunds)), f"a write ran twice: {refunds}"


@pytest.mark.parametrize("seed", [1])
def test_no_write_runs_twice(tmp_path, seed):
    with refunding(tmp_path) as mesh:
        Operator(seed, mesh.project, mesh.client, mesh.deploy).check(steps=50, pause=0.05)


@pytest.mark.slow
def test_no_write_runs_twice_under_kill_9(tmp_path):
    with Provider() as provider:
        project = Project(tmp_path, provider)
        with Cluster(project.file, env={"ROLEMESH_LEASE": "2s"}) as cluster:
            running = cluster.up(*ROLES, "editor")

            def replace_worker(role):
                running[role].kill()
                running[role] = cluster.worker(role)

            Operator(2, project, cluster.client, replace_worker).check(steps=20, pause=0.5)
