"""These tests read the metrics of real processes. They share one mesh, and the last ones stop it."""

import re
import signal
import socket
from types import SimpleNamespace

import pytest

from tests.docs.pages import Page
from tests.orchestrator.service.metrics.measured_mesh import measured_mesh, run_workload
from tests.support.cluster import Cluster
from tests.support.processes import until
from tests.support.scrape import Scrape, get, url_of


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    with (
        measured_mesh(tmp_path_factory.mktemp("measured")) as file,
        Cluster(file, env={"ROLEMESH_LEASE": "4s"}) as cluster,
    ):
        file.write_text(file.read_text().replace("    prompt: Write.", "    prompt: Write.\n    isolation: process"))
        workers = [cluster.spawn("worker", role, "--port", "0") for role in ("writer", "clerk")]
        cluster.client.submit("invented_by_a_client")  # Before there is a catalogue to refuse it.
        orchestrators = [cluster.spawn("orchestrator", "--port", "0") for _ in range(2)]
        urls = [url_of(process.ready()) for process in (*orchestrators, *workers)]
        run_workload(cluster.client, 1)
        cluster.client.submit("ask")
        until(lambda: Scrape(*urls)("approvals_waiting"))
        yield SimpleNamespace(cluster=cluster, orchestrators=orchestrators, urls=urls, seen=Scrape(*urls))


def test_counters_match_the_runs_made(mesh):
    seen = mesh.seen
    assert (seen("runs_submitted_total"), seen("runs_total"), seen("run_duration_seconds_count")) == (7, 6, 6)
    assert seen("runs_total", workflow="file", status="succeeded") == 3
    assert seen("runs_total", workflow="file", status="failed") == 1
    assert (seen("tasks_total", role="clerk"), seen("cache_hits_total"), seen("retries_total")) == (5, 1, 1)
    assert [seen("attempts_total", role="clerk", outcome=each) for each in ("succeeded", "failed")] == [3, 2]
    assert seen("attempt_duration_seconds_count", role="clerk") == 5
    assert seen("task_wait_seconds_count", role="clerk") == 4
    assert seen("delegations_total", role="writer", delegate="clerk") == 1
    assert seen("dead_letters_total", role="clerk") == seen("dead_letters_open", role="clerk") == 1


def test_tokens_and_cost_are_counted_once(mesh):
    seen = mesh.seen
    assert [seen("tokens_total", role="writer", model="main", direction=way) for way in ("input", "output")] == [
        300,
        30,
    ]
    assert seen("tokens_total", role="clerk", model="(reported)") == 7
    assert seen("tokens_total") == 337
    assert seen("cost_usd_total") == pytest.approx(0.36) == seen("limit_used", cap="usd_per_day")


def test_calls_made_in_a_child_process_are_counted_and_replayed_ones_are_not(mesh):
    seen = mesh.seen
    assert [seen("tool_calls_total", tool="look", outcome=each) for each in ("succeeded", "failed")] == [1, 1]
    assert (seen("model_errors_total", trouble="rate_limited"), seen("invalid_replies_total")) == (1, 1)
    assert seen("context_use_ratio_sum", model="main") == pytest.approx(0.03)
    assert seen("limit_requests_total", limit="quota") == 4


def test_invented_names_make_no_series(mesh):
    assert not [sample for sample in mesh.seen.samples if "invented" in str(sample.labels)]
    assert mesh.seen("run_failures_total", workflow="(other)", code="unknown_workflow") == 1
    assert mesh.seen("attempt_errors_total", role="clerk", code="(other)") == 1
    assert {sample.labels["mesh"] for sample in mesh.seen.samples} == {"measured"}


def test_a_standby_doubles_nothing_and_is_ready(mesh):
    assert mesh.seen("leader") == mesh.seen("role_workers", role="clerk") == mesh.seen("approvals_waiting") == 1
    assert {get(url + probe).status_code for url in mesh.urls for probe in ("/healthz", "/readyz")} == {200}


def test_the_manual_lists_exactly_the_metrics_that_there_are(mesh):
    names = {family.name + ("_total" if family.type == "counter" else "") for family in mesh.seen.families}
    cells = " ".join(re.findall(r"^\|([^|]*)", Page("docs/monitoring.md").prose, re.MULTILINE))
    assert set(re.findall(r"`(rolemesh_\w+)`", cells)) == names


def test_a_port_in_use_is_a_clear_error(mesh):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = mesh.cluster.cli("orchestrator", "--port", port := taken.getsockname()[1])
    assert done.returncode
    assert f"port {port} on 127.0.0.1 is in use" in done.stderr
    assert "Traceback" not in done.stderr


def test_the_gauges_move_to_the_next_leader(mesh):
    first, second = sorted(mesh.orchestrators, key=lambda process: not process.events("leading"))
    first.signal(signal.SIGTERM)
    until(lambda: Scrape(url_of(second))("approvals_waiting") == 1)
    assert Scrape(url_of(second))("runs_total") == 0
    mesh.urls.remove(url_of(first))


def test_without_redis_a_process_is_healthy_but_not_ready(mesh):
    mesh.cluster.store.kill()
    for url in mesh.urls:
        until(lambda url=url: get(f"{url}/readyz").text == "waiting for the store\n")
        assert get(f"{url}/healthz").status_code == 200
    assert Scrape(*mesh.urls)("role_backlog") is None
    mesh.cluster.store.start()
    until(lambda: all(get(f"{url}/readyz").status_code == 200 for url in mesh.urls))
