"""A short chaos run, and proof that its checker can fail."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import rolemesh_broker
from benchmarks.chaos import checker
from benchmarks.chaos.faults import FAULTS
from benchmarks.chaos.trial import run_trial

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def trial(tmp_path_factory):
    return run_trial(tmp_path_factory.mktemp("chaos"), seed=1, runs=300, faults=len(FAULTS))


@pytest.fixture
def observations(trial):
    return trial[0]


def test_every_promise_is_kept_through_each_kind_of_fault(trial):
    observations, injected = trial
    assert checker.check(observations) == {promise: [] for promise in checker.CHECKS}
    assert injected.keys() == FAULTS.keys()


def test_the_checker_fails_on_a_build_that_forgets_the_tasks_of_a_dead_worker(tmp_path):
    broken = tmp_path / "build" / "rolemesh_broker"
    shutil.copytree(Path(rolemesh_broker.__file__).parent, broken)
    script = broken / "store" / "lua" / "leader" / "check_workers.lua"
    assert script.read_text().count("post('lost', ") == 1
    script.write_text(script.read_text().replace("post('lost', ", "post('nudge', "))
    env = {"PYTHONPATH": str(broken.parent)}

    observations, _ = run_trial(tmp_path, seed=1, runs=100, faults=2, kinds=["kill-worker"], stall_timeout=4, env=env)

    assert any("never ended" in violation for violation in checker.lost(observations))
    assert any(":tickets:" in violation for violation in checker.left_behind(observations))


def a_diamond(observations):
    return next(run for run in observations.runs.values() if run.workflow == "diamond")


def with_output(observations, run, **first_item):
    changed = replace(run, output=[run.output[0] | first_item, *run.output[1:]])
    return replace(observations, runs=observations.runs | {run.id: changed})


def test_the_checker_sees_an_acknowledged_run_that_is_gone(observations):
    assert list(checker.lost(replace(observations, runs=observations.runs | {"run-3": None})))


def test_the_checker_sees_a_wrong_number(observations):
    assert list(checker.wrong(with_output(observations, a_diamond(observations), n=-1)))


def test_the_checker_sees_two_results_of_one_task_in_use(observations):
    assert list(checker.committed_twice(with_output(observations, a_diamond(observations), nonce="another")))


def test_the_checker_sees_a_success_recorded_twice(observations):
    history = observations.histories[a_diamond(observations).id]
    again = next(event for event in history if event["type"] == "attempt_succeeded")
    assert list(checker.committed_twice(replace(observations, histories={"run": [*history, again]})))


def test_the_checker_sees_an_unplanned_dead_letter(observations):
    assert list(
        checker.left_behind(
            replace(observations, dead_letters=[*observations.dead_letters, ("run-3", "a", "worker_lost")])
        )
    )
