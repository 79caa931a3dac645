"""The API, over HTTP."""

import json

import pytest
import redis

from rolemesh_broker.store.keys import Keys
from tests.rolemesh.server.api.served_api import at, ended, problem, submit
from tests.support.processes import until

EXACT = {"big": 10**40, "lone \ud83d": "\udc00 退款 \u2028 <b>", "empty": [[], {}], "small": 1e-300}


def pages(mesh, path, between=lambda: None, **query):
    while True:
        page = mesh.api.get(path, params=query).raise_for_status().json()
        yield from (item["id"] for item in page["items"])
        if not page["next"]:
            return
        query["cursor"] = page["next"]
        between()


def events(response):
    assert response.headers["content-type"].startswith("text/event-stream")
    fields = {}
    for line in response.iter_lines():
        if line:
            fields.update([line.split(": ", 1)])
        elif "data" in fields:
            yield fields["id"], json.loads(fields.pop("data"))


@pytest.mark.parametrize("id", ["a/steps", "/b?c#d%2F%", "退款"])
def test_any_id_and_any_json_come_back_exactly(mesh, id):
    run = submit(mesh, "echo", EXACT, id=id, metadata=EXACT, pinned=["Be brief."], priority=7, thread="t")
    info = ended(mesh, run)
    assert [info[key] for key in ("id", "output", "priority", "thread")] == [id, EXACT, 7, "t"]
    assert mesh.api.get(f"{run}/input").json() == mesh.api.get(f"{run}/output?path=do").json() == EXACT
    export = mesh.api.get(f"{run}/export").json()["runs"][id]
    assert [export["values"][export["head"][key]] for key in ("metadata", "pinned")] == [EXACT, ["Be brief."]]


def test_json_that_is_sent_as_a_form_is_refused_with_the_header_to_add(mesh):
    as_curl_sends_it = {"Content-Type": "application/x-www-form-urlencoded"}
    response = mesh.api.post("/v1/runs", content='{"workflow": "echo"}', headers=as_curl_sends_it)
    assert problem(response) == (422, "invalid_input")
    assert "Content-Type: application/json" in response.json()["message"]


def test_a_key_gives_one_run_which_joins_the_caller_s_trace(mesh):
    def post(**body):
        headers = {"Idempotency-Key": "once", "traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"}
        return mesh.api.post("/v1/runs", json={"workflow": "echo", **body}, headers=headers)

    assert {(run["id"], run["trace_id"]) for run in (post().json(), post().json())} == {("once", "ab" * 16)}
    assert problem(post(input=1)) == (409, "conflict")
    assert problem(post(id="other")) == (422, "invalid_input")
    assert mesh.api.post("/v1/runs", json={"workflow": "echo"}, headers={"traceparent": "junk"}).status_code == 202


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ('{"workflow": "absent"}', (404, "unknown_workflow")),
        ('{"workflow": "echo", "inptu": 1}', (422, "invalid_input")),
        ('{"workflow": "echo", "input": NaN}', (422, "invalid_input")),
        ('{"workflow": "echo", "input": 1e999}', (422, "invalid_input")),
        ('{"workflow": "echo", "metadata": [1]}', (422, "invalid_input")),
        ('{"workflow": "\\ud800", "\\ud800": 1}', (422, "invalid_input")),
        ("[" * 5000, (413, "too_large")),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_submission_gets_a_code(mesh, body, expected):
    until(lambda: mesh.client.status().leader)
    assert problem(mesh.api.post("/v1/runs", content=body, headers={"Content-Type": "application/json"})) == expected


def test_pages_neither_skip_nor_repeat_while_runs_come_and_go(mesh, monkeypatch):
    monkeypatch.setattr(mesh.app.state.client._store, "scan_size", 2)
    monkeypatch.setattr(mesh.app.state.client._store, "scan_seconds", 0)
    names = [f"page-{number:02}" for number in range(14)]
    for number, name in enumerate(names):
        ended(mesh, submit(mesh, "echo" if number % 7 else "half", 2, id=name, thread='"x"' if number < 2 else None))
    assert list(pages(mesh, "/v1/runs", workflow="half", status="succeeded", search="page")) == [names[7], names[0]]
    assert list(pages(mesh, "/v1/runs", thread='"x"')) == [names[1], names[0]]
    with redis.from_url(mesh.redis_url) as store:
        store.zadd("shop:runs", dict.fromkeys(names, 1700000000.123))  # Runs that one event starts share their time.
        seen = []

        def churn():
            submit(mesh, "echo")
            store.zrem("shop:runs", *seen[-1:] or ["none"])

        for name in pages(mesh, "/v1/runs", churn, limit=3):
            seen.append(name)
    assert [name for name in seen if name in names] == names[::-1] and len(set(seen)) == len(seen)
    assert problem(mesh.api.get("/v1/runs?cursor=x")) == (422, "invalid_input")


def test_steps_come_in_pages(mesh):
    ended(mesh, run := submit(mesh, "each", [1, 2, 3]))
    page = mesh.api.get(f"{run}/steps?offset=1&limit=2").json()
    assert ([step["path"] for step in page["items"]], page["total"]) == (["do/0", "do/1"], 4)


def test_a_stream_has_each_reply_s_text_and_resumes_where_it_broke(mesh):
    mesh.model.add("one\n\nid: 9", "two\n\nid: 9", "\u2028退款")
    run = submit(mesh, "talk", id="talk/1")
    with mesh.api.stream("GET", f"{run}/events") as response:
        first = []
        for event in events(response):
            first.append(event)
            if event[1]["type"] == "model_call":
                break
    with mesh.api.stream("GET", f"{run}/events", headers={"Last-Event-ID": first[-1][0]}) as response:
        for event in events(response):
            first.append(event)
            if event[1]["type"] == "person_asked":
                mesh.api.post(at("approvals", event[1]["approval"], "answer"), json={"value": 1})
    assert [id for id, _ in first] == [str(number + 1) for number in range(len(first))]
    texts = [event["text"] for _, event in first if event["type"] == "model_call"]
    assert texts == ["one\n\nid: 9", "two\n\nid: 9", "\u2028退款"] and first[-1][1]["type"] == "run_succeeded"
    assert [entry["result"]["text"] for entry in mesh.api.get(f"{run}/journal?path=say").json()] == texts
    assert mesh.api.get(f"{run}/events", headers={"Last-Event-ID": first[-1][0]}).status_code == 204
    assert problem(mesh.api.get("/v1/runs/absent/events")) == (404, "not_found")


@pytest.mark.parametrize("stored_by", ["this release", "0.1.0"])
def test_a_model_call_finds_its_reply_by_its_id_or_in_an_older_run_by_order(mesh, stored_by):
    mesh.model.add("one", "two", "six")
    run = mesh.client.submit("talk")
    until(lambda: list(mesh.client.approvals(run=run.id)))
    with redis.from_url(mesh.redis_url) as store:
        key = Keys("shop").history + run.id
        for index, event in enumerate(map(json.loads, store.lrange(key, 0, -1))):
            if event["type"] == "model_call":
                if stored_by == "0.1.0":
                    del event["call"]
                else:
                    event["output_tokens"] += 1  # Now only the id can pair the event with its reply.
                store.lset(key, index, json.dumps(event))
    with mesh.api.stream("GET", at("runs", run.id, "events"), params={"follow": False}) as response:
        texts = [event["text"] for _, event in events(response) if event["type"] == "model_call"]
    run.cancel()
    assert texts == ["one", "two", "six"]


def test_a_decision_records_who_made_it_and_a_cancelled_run_resumes(mesh):
    run = submit(mesh, "ask", id="ask/1")
    until(lambda: list(pages(mesh, "/v1/approvals", run="ask/1")))
    assert not list(pages(mesh, "/v1/approvals", run="ask"))
    mesh.api.post(f"{run}/cancel").raise_for_status()
    assert ended(mesh, run)["status"] == "cancelled"
    mesh.api.post(f"{run}/resume", json={"tokens": 10, "usd": 1}).raise_for_status()
    (approval,) = until(lambda: list(pages(mesh, "/v1/approvals", run="ask/1")))
    decided = mesh.api.post(at("approvals", approval, "answer"), json={"value": 10**30, "by": "Ann"}).json()
    assert (decided["by"], ended(mesh, run)["output"]) == ("Ann (API)", 10**30)
    assert problem(mesh.api.post(at("approvals", approval, "reject"))) == (409, "conflict")


def test_dead_letters_are_redriven_with_a_correction_or_discarded(mesh):
    runs = [submit(mesh, "half", EXACT, id=f"dead/{number}") for number in range(2)]
    assert [ended(mesh, run)["error"]["code"] for run in runs] == ["handler_error"] * 2
    mended, dropped = sorted(pages(mesh, "/v1/dead-letters", role="half", code="handler_error", limit=1))
    assert mesh.api.get(at("dead-letters", mended)).json()["envelope"]["payload"] == EXACT
    assert mesh.api.post(at("dead-letters", mended, "redrive"), json={"input": 8}).json()["id"] == "dead/0"
    assert ended(mesh, runs[0])["output"] == 4
    assert mesh.api.post(at("dead-letters", dropped, "discard")).status_code == 204
    assert not list(pages(mesh, "/v1/dead-letters"))


def test_a_paused_role_shows_its_backlog(mesh):
    assert mesh.api.post("/v1/roles/half/pause").json()["paused"]
    run = submit(mesh, "half", 2)
    until(lambda: mesh.api.get("/v1/roles").json()["roles"]["half"]["backlog"] == 1)
    assert mesh.api.get(f"{run}?wait=0.01").json()["status"] == "queued"
    assert not mesh.api.post("/v1/roles/half/resume").json()["paused"]
    assert ended(mesh, run)["output"] == 1
    assert problem(mesh.api.post("/v1/roles/absent/pause")) == (404, "unknown_role")
    metrics = mesh.api.get("/metrics").text
    assert 'rolemesh_api_request_seconds_count{mesh="shop",route="/v1/roles/{name}/pause",status="404"} 1' in metrics


@pytest.mark.parametrize("route", ["events", "stream"])
def test_a_quiet_stream_is_kept_open_by_comments(mesh, monkeypatch, route):
    monkeypatch.setattr("rolemesh.server.api.following.KEEP_ALIVE_SECONDS", 0.02)
    run = submit(mesh, "ask")
    with mesh.api.stream("GET", f"{run}/{route}") as response:
        assert ": ping" in response.iter_lines()
    mesh.api.post(f"{run}/cancel")
    ended(mesh, run)


def test_a_long_history_comes_whole_and_can_be_resumed_anywhere(mesh):
    ended(mesh, run := submit(mesh, "each", list(range(70))))
    with mesh.api.stream("GET", f"{run}/events") as response:
        whole = list(events(response))
    assert [id for id, _ in whole] == [str(number + 1) for number in range(len(whole))]
    assert len(whole) > 200 and whole[-1][1]["type"] == "run_succeeded"
    with mesh.api.stream("GET", f"{run}/events", headers={"Last-Event-ID": "101"}) as response:
        assert list(events(response)) == whole[101:]
