"""Measures how long the API and the console take to answer, with many runs stored.

Two runs are executed. The store is then filled with copies of one of them, under other ids and times.
"""

import secrets
import sys
import time

import httpx2

from benchmarks.clusters import cluster_of
from benchmarks.report import conclude, options, spread
from rolemesh_protocol.runs.records import RunHead

LIMIT_MS = 200
MESH = {
    "roles": {"echo": {"handler": "handlers:echo"}},
    "workflows": {
        "common": {"steps": {"each": {"role": "echo", "for_each": "{{ input }}"}}},
        "rare": {"steps": {"one": {"role": "echo"}}},
    },
}


def fill(cluster, count):
    """The one `rare` run is the oldest, which is the worst case for a filter."""
    keys = cluster.keys
    store = cluster.redis
    cluster.client.submit("common", list(range(5)), id="original").result(60)
    cluster.client.submit("rare", id="rare").result(60)
    head = RunHead.model_validate_json(store.hget(f"{keys.run}original", "head"))
    began = time.time()
    with store.pipeline(transaction=False) as pipeline:
        for number in range(count):
            copy = head.model_copy(update={"id": f"run-{number}", "submitted_at": began + number / 1e5})
            for key in (keys.run, keys.history):
                pipeline.copy(key + head.id, key + copy.id)
            pipeline.hset(keys.run + copy.id, "head", copy.encode())
            for index in (keys.runs, keys.runs_in + copy.status):
                pipeline.zadd(index, {copy.id: copy.submitted_at})
            if number % 1000 == 999:
                pipeline.execute()
        pipeline.execute()


def milliseconds(http, path, expected):
    began = time.perf_counter()
    response = http.get(path).raise_for_status()
    took = 1000 * (time.perf_counter() - began)
    if expected not in response.text:
        raise AssertionError(f"{path} does not show {expected}")
    return took


def main():
    args = options(__doc__, runs=(100_000, "stored runs"), repeats=(20, "requests for each page"))
    token = secrets.token_hex()
    newest = f"run-{args.runs - 1}"
    middle = f"run-{args.runs // 2}"
    with cluster_of(MESH) as cluster:
        cluster.up()
        fill(cluster, args.runs)
        url = cluster.spawn("serve", "--port", "0", ROLEMESH_API_TOKEN=token).ready().events("api ready")[0]["url"]
        with httpx2.Client(base_url=url, headers={"Authorization": f"Bearer {token}"}, trust_env=False) as http:
            deep = f"{cluster.redis.zscore(cluster.keys.runs, middle)}-{middle.encode().hex()}"
            pages = {
                "API: runs": ("/v1/runs", newest),
                "API: runs, from the middle": (f"/v1/runs?cursor={deep}", f"run-{args.runs // 2 - 1}"),
                "API: runs by status": ("/v1/runs?status=succeeded", newest),
                "API: runs of a rare workflow": ("/v1/runs?workflow=rare", "items"),
                "API: runs by a rare part of the id": ("/v1/runs?search=rare", "items"),
                "API: a run": (f"/v1/runs/{middle}", middle),
                "API: its steps": (f"/v1/runs/{middle}/steps", "each/4"),
                "Console: roles": ("/roles", "echo"),
                "Console: runs": ("/", newest),
                "Console: runs of a rare workflow": ("/?workflow=rare", "rare"),
                "Console: a run": (f"/run?id={middle}", middle),
            }
            times = {name: [milliseconds(http, *page) for _ in range(args.repeats)] for name, page in pages.items()}
    rows = [("Page", "Milliseconds: median (range)"), *((name, spread(took)) for name, took in times.items())]
    target = {f"every answer within {LIMIT_MS} ms": max(map(max, times.values())) <= LIMIT_MS}
    return conclude(f"Browsing {args.runs:,} stored runs, {args.repeats} requests each", rows, target)


if __name__ == "__main__":
    sys.exit(main())
