"""The short chaos run with PostgreSQL, on RabbitMQ, and on Redis 7.0 under Sentinel."""

import pytest

from benchmarks.chaos.checker import MESH_CHECKS
from benchmarks.chaos.faults import DATABASE_FAULTS, RABBITMQ_FAULTS, SENTINEL_FAULTS
from benchmarks.chaos.trial import run_trial
from benchmarks.chaos.workload import plan_runs
from tests.benchmarks.chaos_reports import breaches_of
from tests.support.postgres import Postgres
from tests.support.servers import RabbitMQ, Replicated

pytestmark = pytest.mark.timeout(400)


@pytest.mark.external("PostgreSQL")
def test_no_run_is_lost_on_its_way_to_a_database_that_is_killed_and_frozen(tmp_path):
    kinds = [*DATABASE_FAULTS, "kill-leader", "stop-leader", "kill-store"]
    with Postgres() as database:
        report = run_trial(tmp_path, seed=1, runs=200, faults=5, kinds=kinds, database=database)
    assert breaches_of(report) == {}
    assert report.faults.keys() == set(kinds)


@pytest.mark.external("rabbitmq-server")
def test_every_promise_is_kept_on_rabbitmq(tmp_path):
    kinds = [*RABBITMQ_FAULTS, "kill-worker", "stop-worker", "kill-leader"]
    with RabbitMQ(tmp_path / "broker") as broker:
        report = run_trial(tmp_path, seed=1, runs=200, faults=len(kinds), kinds=kinds, broker=broker)
    assert breaches_of(report) == {}
    assert report.faults.keys() == set(kinds)


@pytest.mark.external("redis-server")
def test_every_promise_is_kept_across_failovers(tmp_path):
    kinds, store = [*SENTINEL_FAULTS, "kill-worker"], Replicated(tmp_path / "store")
    report = run_trial(tmp_path, seed=1, runs=200, faults=len(kinds), kinds=kinds, store=store)
    assert breaches_of(report) == {}
    assert report.faults.keys() == set(kinds)


@pytest.mark.external("redis-server")
def test_the_mesh_heals_after_failovers_that_lose_writes(tmp_path):
    store = Replicated(tmp_path / "store")
    report = run_trial(tmp_path, seed=1, runs=200, faults=2, kinds=["lose-writes"], store=store)
    # Work whose record was lost is done again, so tools, the provider and readers may have seen it twice.
    kept = ["no acknowledged run is lost", "no result is committed twice", *MESH_CHECKS]
    assert [line for guarantee in kept for line in report.breaches.get(guarantee, ())] == []
    # A user may find that a submission was lost. A lost cancellation may have stopped a task, which then fails, and a
    # second one may arrive before there is anything to undo.
    cancelled = tuple(f"{name}:" for name, job in plan_runs(1, 0, 200) if job.cancel_at)
    # After a lost resume, the run is failed until its user resumes it again. Its final outcome must still be right.
    resumed = (name for name, job in plan_runs(1, 0, 200) if job.budget_tokens or job.cap_usd)
    lost_resumes = {f"{name}: its user's wait ended with the status failed" for name in resumed}
    # A thread does not recall what its earlier run had written to memory, if that write was lost.
    in_threads = ((name, job) for name, job in plan_runs(1, 0, 200) if job.thread)
    recalls = tuple(f"{name}: succeeded with" for name, job in in_threads if job.input["do"] == "recall")
    outcomes = ["no outcome is wrong", "the dead letters are the planned ones"]
    wrong = [line for guarantee in outcomes for line in report.breaches.get(guarantee, ()) if line not in lost_resumes]
    excused = (*cancelled, *recalls)
    assert [line for line in wrong if not line.startswith(excused) and "its user met NotFound" not in line] == []
    assert report.faults.total() == 2
