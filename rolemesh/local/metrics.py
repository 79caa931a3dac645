"""This module serves the metrics and health checks of all the local stack's processes at one address."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx2
from prometheus_client import Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from rolemesh_broker.process.listen_address import ListenAddress
from rolemesh_broker.process.monitoring_server import MonitoringServer, PortInUse

DEFAULT_PORT = 9464
_PORTS_TO_TRY = 100
_TIMEOUT_SECONDS = 3


def listen(host: str, port: int | None) -> MonitoringServer:
    """Listen on `port`, or else on the first free port from the default up."""
    if port is None:
        for candidate in range(DEFAULT_PORT, DEFAULT_PORT + _PORTS_TO_TRY):
            with suppress(PortInUse):
                return MonitoringServer(ListenAddress(host, candidate))
    return MonitoringServer(ListenAddress(host, port or 0))


class StackMetrics(Collector):
    """Scrapes each process, and adds the name of the process to its series as the label `process`."""

    def __init__(self, urls: Callable[[], Mapping[str, str | None]]) -> None:
        """`urls` gives each process's own endpoint, or None while it has none."""
        self._urls = urls
        self._http = httpx2.Client(timeout=_TIMEOUT_SECONDS, trust_env=False)  # A proxy cannot reach loopback.

    def serve_on(self, endpoint: MonitoringServer) -> None:
        endpoint.registry.register(self)
        endpoint.unhealthy = lambda: self._problems("/healthz", if_unreachable=None)
        endpoint.unready = lambda: self._problems("/readyz", if_unreachable="no answer")

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for process, (status, text) in self._get_all("/metrics").items():
            for found in text_string_to_metric_families(text) if status == 200 else ():
                family = families.setdefault(found.name, Metric(found.name, found.documentation, found.type))
                for sample in found.samples:
                    family.add_sample(sample.name, sample.labels | {"process": process}, sample.value)
        yield from families.values()

    def _problems(self, path: str, *, if_unreachable: str | None) -> str | None:
        problems = []
        for process, (status, text) in self._get_all(path).items():
            if status != 200 and (problem := text.strip() or if_unreachable):
                problems.append(f"{process}: {problem}")
        return "; ".join(problems) or None

    def _get_all(self, path: str) -> dict[str, tuple[int, str]]:
        urls = self._urls()
        with ThreadPoolExecutor(16) as threads:
            return dict(zip(urls, threads.map(lambda url: self._get(url, path), urls.values()), strict=True))

    def _get(self, url: str | None, path: str) -> tuple[int, str]:
        """Return the status and the body. The status is 0 if the process is unreachable, as during a restart."""
        if url is not None:
            with suppress(httpx2.HTTPError):
                response = self._http.get(url + path)
                return response.status_code, response.text
        return 0, ""
