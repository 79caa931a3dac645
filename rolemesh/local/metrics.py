"""The metrics of all the stack's processes at one address. Each series gets the name of its process as a label."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

from prometheus_client import Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from rolemesh_broker.process.listen_address import ListenAddress
from rolemesh_broker.process.monitoring_server import MonitoringServer, PortInUse

DEFAULT_PORT = 9464
_PORTS_TO_TRY = 100
_SECONDS = 3


def listen(host: str, port: int | None) -> MonitoringServer:
    """Unless a port is asked for, on the first free one from the default up."""
    if port is None:
        for candidate in range(DEFAULT_PORT, DEFAULT_PORT + _PORTS_TO_TRY):
            try:
                return MonitoringServer(ListenAddress(host, candidate))
            except PortInUse:
                continue
    return MonitoringServer(ListenAddress(host, port or 0))


class StackMetrics(Collector):
    def __init__(self, urls: Callable[[], Mapping[str, str | None]]) -> None:
        """`urls` gives each process's own endpoint, or None while it has none."""
        self._urls = urls
        self._opener = build_opener(ProxyHandler({}))

    def serve_on(self, endpoint: MonitoringServer) -> None:
        endpoint.registry.register(self)
        endpoint.unhealthy = lambda: self._complaints("/healthz", silence=None)
        endpoint.unready = lambda: self._complaints("/readyz", silence="no answer")

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for process, (status, text) in self._ask_all("/metrics").items():
            for found in text_string_to_metric_families(text) if status == 200 else ():
                family = families.setdefault(found.name, Metric(found.name, found.documentation, found.type))
                for sample in found.samples:
                    family.add_sample(sample.name, sample.labels | {"process": process}, sample.value)
        yield from families.values()

    def _complaints(self, path: str, *, silence: str | None) -> str | None:
        said = {name: text.strip() or silence for name, (status, text) in self._ask_all(path).items() if status != 200}
        return "; ".join(f"{name}: {text}" for name, text in said.items() if text) or None

    def _ask_all(self, path: str) -> dict[str, tuple[int, str]]:
        urls = self._urls()
        with ThreadPoolExecutor(16) as threads:
            return dict(zip(urls, threads.map(lambda url: self._ask(url, path), urls.values()), strict=True))

    def _ask(self, url: str | None, path: str) -> tuple[int, str]:
        """A process that is being restarted is left out, and fails no scrape."""
        if url is None:
            return 0, ""
        try:
            try:
                response = self._opener.open(url + path, timeout=_SECONDS)
            except HTTPError as refusal:
                response = refusal
            with response:
                return response.status, response.read().decode()
        except (OSError, HTTPException):
            return 0, ""
