"""These tests check the alerts and dashboards against a real Prometheus that scrapes a busy mesh."""

import json
import re
import socket
import subprocess
from contextlib import suppress
from types import SimpleNamespace

import httpx2
import pytest

from tests.docs.pages import ROOT
from tests.orchestrator.service.metrics.measured_mesh import measured_mesh, run_workload
from tests.support.cluster import Cluster
from tests.support.external import program
from tests.support.processes import until
from tests.support.scrape import get, url_of

pytestmark = pytest.mark.external("prometheus")

MONITORING = ROOT / "monitoring"
ALERTS = (MONITORING / "alerts.yml").read_text()
DASHBOARDS = [json.loads(path.read_text()) for path in sorted(MONITORING.glob("dashboards/*.json"))]
VARIABLES = {"$mesh": "measured", "$role": "writer", "$__rate_interval": "5m", "$__range": "5m"}


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("watched")
    with measured_mesh(folder) as file, Cluster(file) as cluster:
        commands = (["orchestrator"], ["orchestrator"], ["worker", "writer"], ["worker", "clerk"], ["worker", "clerk"])
        processes = [cluster.spawn(*words, "--port", "0") for words in commands]
        urls = [url_of(process.ready()) for process in processes]
        job = {"job_name": "rolemesh", "static_configs": [{"targets": [url.removeprefix("http://") for url in urls]}]}
        config = {"global": {"scrape_interval": "1s"}, "rule_files": [str(MONITORING / "alerts.yml")]}
        (folder / "prometheus.yml").write_text(json.dumps(config | {"scrape_configs": [job]}))
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"

        def query(expression):
            with suppress(httpx2.TransportError):
                response = get(f"http://{address}/api/v1/query", query=expression)
                if response.status_code != 503:
                    return [float(each["value"][1]) for each in response.raise_for_status().json()["data"]["result"]]
            return []

        # Debian's build would otherwise use the machine's own configuration and data.
        own = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
        with subprocess.Popen([program("prometheus"), *own], cwd=folder) as server:
            try:
                until(lambda: query("sum(up)") == [len(urls)])
                cluster.client.submit("ask")
                # Some series only appear with the first day's work, and a rate needs two samples.
                for day in (1, 2, 3):
                    run_workload(cluster.client, day)
                    until(lambda day=day: query(f"sum(rolemesh_runs_total) >= {5 * day}"))
                    until(lambda day=day: query(f"sum(rolemesh_tool_calls_total) >= {2 * day}"))
                yield SimpleNamespace(query=query, urls=urls, cluster=cluster)
            finally:
                server.kill()


def test_promtool_fires_every_alert():
    tests = MONITORING / "alerts.test.yml"
    assert set(re.findall(r"- alert: (\w+)", ALERTS)) == set(re.findall(r'alertname="(\w+)"', tests.read_text()))
    done = subprocess.run([program("promtool"), "test", "rules", tests], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_counters_match_what_the_store_holds(watched):
    status = watched.cluster.client.status()
    for ending in ("succeeded", "failed"):
        assert watched.query(f'sum(rolemesh_runs_total{{status="{ending}"}})') == [status.runs[ending]]
    assert watched.query("sum(rolemesh_tokens_total)") == [sum(role.usage.tokens for role in status.roles.values())]
    until(lambda: watched.query("sum(rolemesh_dead_letters_open)") == [status.dead_letters])
    assert watched.query('sum(rolemesh_role_workers{role="clerk"})') == [2]


@pytest.mark.parametrize("dashboard", DASHBOARDS, ids=lambda dashboard: dashboard["uid"])
def test_every_query_of_a_dashboard_returns_numbers(watched, dashboard):
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    variables = [each["query"] for each in dashboard["templating"]["list"] if each["type"] == "query"]
    queries += [re.sub(r"label_values\((.+), (\w+)\)", r"count by (\2) (\1)", each) for each in variables]
    filled = [re.sub(r"\$\w+", lambda match: VARIABLES[match[0]], query) for query in queries]
    assert [query for query in filled if not any(value >= 0 for value in watched.query(query))] == []


def test_every_series_that_an_alert_names_exists(watched):
    assert [name for name in set(re.findall(r"rolemesh_\w+", ALERTS)) if not watched.query(name)] == []


def test_promtool_finds_no_fault_in_what_is_served(watched):
    for url in watched.urls:
        subprocess.run([program("promtool"), "check", "metrics"], input=get(f"{url}/metrics").content, check=True)
