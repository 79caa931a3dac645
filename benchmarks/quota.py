"""Measures how four workers with a deep backlog use a provider's quota of requests and tokens for any sliding minute.

The mesh's limits are exactly the provider's quota. The cases run side by side, each with its own provider and workers.
Use is what the provider billed from its first request on. A token limit fills its minute and then pauses, so a short
period depends on how many pauses it holds. The target is therefore for the whole run, not for the part after a minute.
"""

import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass

from benchmarks.clusters import cluster_of
from benchmarks.report import conclude, options
from tests.support.processes import until
from tests.support.provider import Provider, text

WORKERS = 4
TARGET_USE = 0.9
MINUTE = 60


@dataclass(frozen=True)
class Case:
    """A provider's quota, and the size and duration of each call."""

    name: str
    rpm: int
    tpm: int
    input_tokens: int
    output_tokens: int
    max_output_tokens: int
    call_seconds: float

    def provider(self):
        def script(request):
            return text("Done.", usage=(request.input_tokens, self.output_tokens), delay=self.call_seconds)

        return Provider(script, rpm=self.rpm, tpm=self.tpm)

    def backlog(self, seconds):
        """Return twice as many inputs as the quota lets through, and more than the workers can hold."""
        a_minute = min(self.rpm, self.tpm / (self.input_tokens + self.output_tokens))
        return ["the " * self.input_tokens] * round(200 + 2 * a_minute * seconds / MINUTE)

    def use(self, requests, start, end):
        """Return the share of the tighter quota that was used."""
        billed = [request.tokens for request in requests if request.status == 200 and start <= request.time < end]
        minutes = (end - start) / MINUTE
        return max(len(billed) / self.rpm, sum(billed) / self.tpm) / minutes


CASES = [
    Case("requests", 300, 1_000_000, 200, 100, 1000, 0.2),
    Case("tokens", 1000, 90_000, 200, 100, 4096, 0.05),
    Case("slow_calls", 1000, 90_000, 200, 100, 1000, 1),
    Case("large_calls", 1000, 200_000, 5000, 300, 4096, 1),
]


def mesh_of(providers):
    mesh = {"limits": {}, "models": {}, "roles": {}, "workflows": {}}
    for case, provider in providers.items():
        name = case.name
        longest = case.max_output_tokens
        mesh["limits"][name] = {"requests_per_minute": case.rpm, "tokens_per_minute": case.tpm}
        mesh["models"][name] = {"model": name, "base_url": provider.url, "max_output_tokens": longest, "limits": [name]}
        mesh["roles"][name] = {"model": name, "prompt": "Answer."}
        mesh["workflows"][name] = {"steps": {"ask": {"role": name}}}
    return mesh


def trial(cases, seconds):
    """For each case: its use of the tighter quota, in all and after the first minute, and the number of 429s."""
    with ExitStack() as running:
        providers = {case: running.enter_context(case.provider()) for case in cases}
        cluster = running.enter_context(cluster_of(mesh_of(providers)))
        for case in cases:
            for worker in [cluster.spawn("worker", case.name) for _ in range(WORKERS)]:
                worker.ready()
        cluster.orchestrator()
        for case in cases:
            cluster.client.submit_many(case.name, case.backlog(seconds))
        until(lambda: all(provider.requests for provider in providers.values()))
        time.sleep(seconds)
    for case, provider in providers.items():
        requests = provider.requests
        start = provider.requests[0].time
        uses = [case.use(requests, start + skipped, start + seconds) for skipped in (0, MINUTE)]
        yield case, *uses, sum(request.status == 429 for request in requests)


def main(seconds, only):
    cases = [case for case in CASES if only in ("all", case.name)]
    if not cases or seconds < 2 * MINUTE:
        sys.exit(f"Give at least {2 * MINUTE} seconds, and one of: all, {', '.join(case.name for case in CASES)}")
    found = list(trial(cases, seconds))
    rows = [
        (
            case.name,
            f"{case.input_tokens} + {case.output_tokens} of {case.max_output_tokens}, {case.call_seconds} s",
            f"{case.rpm:,} requests, {case.tpm:,} tokens",
            f"{use:.1%}",
            f"{later:.1%}",
            refused,
        )
        for case, use, later, refused in found
    ]
    return conclude(
        f"{WORKERS} workers for each provider, {seconds} s. A call: tokens in + out of max_output_tokens, and its time",
        [("Case", "A call", "A minute's quota", "Use", "After a minute", "429s"), *rows],
        {
            f"at least {TARGET_USE:.0%} of the tighter quota is used": all(use >= TARGET_USE for _, use, _, _ in found),
            "no request is refused": not any(refused for *_, refused in found),
        },
    )


if __name__ == "__main__":
    args = options(__doc__, seconds=(125, "the length of the run"), only=("all", "the one case to run"))
    sys.exit(main(**vars(args)))
