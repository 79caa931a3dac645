"""The rolling restart of benchmarks/scaling.py, at its smallest."""

import pytest

from benchmarks.clusters import cluster_of
from benchmarks.scaling import MESH, attempts_made, rolling_restart


@pytest.mark.slow
def test_a_rolling_restart_under_load_fails_no_run_and_repeats_no_attempt():
    with cluster_of(MESH) as cluster:
        first = cluster.up()
        old = [(("worker", "slow"), first["slow"]), (("orchestrator",), first["orchestrator"])]
        runs, statuses = rolling_restart(cluster, old, 0.05)
        assert {run.status for run in runs} == {"succeeded"}
        assert statuses == [0, 0]
        assert attempts_made(cluster) == len(runs)
