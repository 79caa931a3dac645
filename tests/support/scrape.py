"""These helpers read the metrics that a process serves."""

import httpx2
from prometheus_client.parser import text_string_to_metric_families

from tests.support.processes import until

_CLIENT = httpx2.Client(trust_env=False, timeout=30)


def get(url, **params):
    return _CLIENT.get(url, params=params)


def url_of(process):
    """Return the URL of a process that was started with --port."""
    return until(lambda: process.events("listening"))[-1]["url"]


class Scrape:
    def __init__(self, *urls):
        texts = (get(f"{url}/metrics").raise_for_status().text for url in urls)
        self.families = [family for text in texts for family in text_string_to_metric_families(text)]
        self.samples = [sample for family in self.families for sample in family.samples]

    def __call__(self, name, **labels):
        """The sum of the series that match, or None if there are none."""
        found = [s.value for s in self.samples if s.name == f"rolemesh_{name}" and labels.items() <= s.labels.items()]
        return sum(found) if found else None
