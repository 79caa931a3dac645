"""The console's pages and forms, over HTTP."""

import asyncio
import html
import json
import re

import pytest

from rolemesh.cli.descriptions import describe_run
from rolemesh.client.asynchronous import AsyncClient
from rolemesh.client.inspection.timeline import events_by_path, intervals
from rolemesh.client.inspection.tree import read_tree
from rolemesh.server.console.formatting import exact
from rolemesh_protocol.runs.states import TaskState
from tests.rolemesh.server.console.served_console import HOSTILE, READ
from tests.support.processes import until


def get(shop, path, **query):
    response = shop.http.get(path, params=query or None)
    assert response.status_code == 200, response.text
    return response.text


def words(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())


def link(page, label):
    return html.unescape(re.search(rf'href="([^"]*)"[^>]*>[^<]*{label}', page)[1])


def detail(page):
    return words(page.partition('aria-label="Details">')[2])


def rows(page):
    return re.findall(r'<i class="dot"></i><b>(.*?)</b>', page)


def fields(page):
    return {name: html.unescape(value) for name, value in re.findall(r'"hidden" name="(\w+)" value="([^"]*)"', page)}


@pytest.fixture(scope="module")
def answered(shop):
    run, approval = shop.asking(id="ticket/1?a#b%2F", thread="customer-1")
    shop.http.post("/approvals", data={"id": approval.id, "verdict": "approve", "note": "Checked"})
    run.result(60)
    return run


def test_a_step_shows_its_prompt_reply_calls_and_cost(shop, answered):
    shown = detail(get(shop, "/run", id=answered.id, step="settle"))
    expected = ("You settle complaints", "Raw reply: call refund", "approved by API: Checked", "refunded A-1047", "$0.")
    assert [each for each in expected if each not in shown] == []


def test_each_attempt_and_each_draft_has_its_own_record(shop, answered):
    retried = detail(get(shop, "/run", id=answered.id, step="orders/1"))
    assert re.search("Attempt 1 .*closed the connection.*Traceback.*Attempt 2", retried)
    first, second = (detail(get(shop, "/run", id=answered.id, step=f"reply/draft{n}")) for n in (1, 2))
    assert re.findall(r"Raw reply (\w+)", first + second) == ["We", "Sorry"]


def test_the_graph_and_the_timeline_unfold_children_and_patterns(shop, answered):
    page = get(shop, "/run", id=answered.id, step="reply")
    assert {"search", "item 1", "draft2"} <= set(rows(page))
    assert page.count('class="arrow"') == 5 + 3
    assert {"work", "failure", "person"} <= set(re.findall(r'<rect class="(\w+)" x="[\d.]+%', page))


def test_the_terminal_draws_the_same_tree(shop, answered):
    async def tree():
        async with AsyncClient("shop", shop.redis_url) as client:
            return await read_tree(await client.get(answered.id), items=1)

    shown = describe_run(answered.info(), None, asyncio.run(tree()), [])
    assert re.search(r"^policy .*\n└─ search +succeeded +librarian", shown, re.M)
    assert re.search(r"^orders .*2 succeeded\n├─ orders/0 .*\n└─ 1 more$", shown, re.M)


def test_runs_are_searched_and_paged(shop, answered):
    for query in ({"q": "1?a#"}, {"thread": "customer-1"}, {"workflow": "answer", "status": "succeeded"}):
        assert "customer-1" in words(get(shop, link(get(shop, "/", **query), "ticket/1")))
    assert "No run matches" in get(shop, "/", q="1?a#", status="failed")
    shop.client.submit_many("echo", range(51), ids=[f"paged-{n:02}" for n in range(51)])[-1].wait(60)
    first = get(shop, "/", q="paged-")
    listed = re.findall(r">(paged-\d+)<", first + get(shop, link(first, "Older")))
    assert listed == [f"paged-{n:02}" for n in reversed(range(51))]


def test_a_failed_run_opens_at_the_step_that_caused_it(shop):
    run = shop.ended("nest", [*range(12), {"needs": "never", "why": "no such parcel"}])
    page = get(shop, "/run", id=run.id)
    assert re.match("each › item 12 › say failed.*no such parcel", detail(page))
    assert detail(get(shop, link(page, "Failed at"))) == detail(page)


def test_a_long_for_each_is_summarised_and_paged(shop):
    run = shop.ended("many", [*range(70), {"needs": "never"}])
    page = get(shop, "/run", id=run.id)
    assert rows(page) == ["each", *(f"item {n}" for n in (*range(7), 70)), "try"]
    zoomed = get(shop, link(page, "63 more"))
    assert rows(get(shop, link(zoomed, "Next")))[1:3] == ["item 50", "item 51"]
    assert rows(get(shop, link(zoomed, "handled"))) == ["each", "item 70", "try"]
    assert detail(get(shop, "/run", id=run.id, step="each/44/try")).startswith("each › item 44")


def test_hostile_text_stays_text_on_every_page(shop):
    text, name = f"{HOSTILE}\u202e\ud800", '"><script>..//?#%'
    failed = shop.ended("echo", {"needs": "never", "why": text}, id=name, thread=name)
    asking, _ = shop.asking(text)
    pages = [get(shop, path) for path in ("/", "/approvals", "/dead-letters")]
    pages += [get(shop, "/run", id=failed.id), get(shop, "/run", id=asking.id, step="settle")]
    pages += [get(shop, "/dead-letter", id=f"{name}.1")]
    for page in pages:
        assert "&lt;img src=x" in page
        assert not re.search("<img|<script>|\u202e", page)
    assert "\\u202e\\ud800" in pages[1]
    asking.cancel()


def test_arguments_are_exact_and_hide_nothing():
    value = {"to\u200b": ["é\u202e\u00a0\u3164\ufe0f\U000e0041\x7f\\u202e", "中" * 60], "n": [[1] * 4000, {}]}
    assert json.loads(exact(value)) == value
    assert {char for char in exact(value) if not " " <= char <= "~"} == {"é", "中", "\n"}


def test_a_group_of_letters_is_redriven_without_later_ones(shop):
    shop.client.discard(*(letter.id for letter in shop.client.dead_letters()))
    seen = [shop.ended("echo", {"needs": "stock"}) for _ in range(2)]
    other = shop.ended("answer", {"text": "", "orders": [1]})
    form = fields(get(shop, "/dead-letters", role="echo"))
    assert re.search("2 handler_error in echo.*1 invalid_input in orders", words(get(shop, "/dead-letters")))
    later = shop.ended("echo", {"needs": "stock"})
    (shop.folder / "stock").touch()
    shop.http.post("/dead-letters", data=form | {"action": "redrive"})
    assert [run.result(60) for run in seen] == [{"needs": "stock"}] * 2
    assert {letter.run_id for letter in shop.client.dead_letters()} == {other.id, later.id}
    shop.http.post("/dead-letters", data=fields(get(shop, "/dead-letters", role="orders")) | {"action": "discard"})
    assert [letter.run_id for letter in shop.client.dead_letters()] == [later.id]


def test_a_run_is_cancelled_resumed_and_answered(shop):
    run = shop.client.submit("ask", "How good?")
    until(lambda: run.status() == "waiting")
    assert "Resume" in shop.http.post("/run/cancel", data={"id": run.id}).text
    shop.http.post("/run/resume", data={"id": run.id, "tokens": "", "usd": ""})
    (approval,) = until(lambda: list(shop.client.approvals(run=run.id)))
    answer = {"id": approval.id, "verdict": "answer"}
    refused = shop.http.post("/approvals", data=answer | {"answer": '"four"'})
    assert (refused.status_code, "matches its schema" in refused.text) == (422, True)
    shop.http.post("/approvals", data=answer | {"answer": "4"})
    assert run.result(60) == 4


def test_a_redacted_run_offers_no_resume(shop):
    run, _ = shop.asking()
    run.cancel()
    run.wait(60)
    assert "Resume" in get(shop, "/run", id=run.id)
    assert run.redact("text")
    assert "Resume" not in get(shop, "/run", id=run.id)


def test_a_reader_sees_no_actions_and_may_take_none(shop):
    run, approval = shop.asking()
    failed = shop.ended("echo", {"needs": "never"})
    reader = {"Authorization": f"Bearer {READ}"}
    for path in ("/approvals", "/dead-letters", f"/run?id={run.id}&step=settle/2", f"/dead-letter?id={failed.id}.1"):
        assert get(shop, path).count('method="post"') > 1
        assert re.findall('method="post" action="(.*?)"', shop.http.get(path, headers=reader).text) == ["/sign-out"]
    assert (
        shop.http.post("/approvals", data={"id": approval.id, "verdict": "approve"}, headers=reader).status_code == 403
    )
    assert shop.client.approval(approval.id).status == "pending"


def test_roles_show_their_backlog(shop):
    shop.client.pause("librarian")
    run = shop.client.submit("research", "refunds")
    until(lambda: re.search(r"librarian paused 1 0 of \d+ 1 0", words(get(shop, "/roles"))))
    assert 'class="queue" x=' in get(shop, "/run", id=run.id)
    shop.client.unpause("librarian")


@pytest.mark.parametrize(
    ("path", "status"), [("/run?id=none", 404), ("/run?id=%00", 404), ("/run?id=a&page=0", 422), ("/?cursor=x", 422)]
)
def test_a_bad_address_gets_a_page_that_says_so(shop, path, status):
    response = shop.http.get(path)
    assert (response.status_code, 'role="alert"' in response.text) == (status, True)


def test_the_timeline_tells_each_kind_of_waiting_from_working():
    history = [
        {"at": at, "type": kind, "path": path, "attempt": 1, "seconds": seconds}
        for at, kind, path, seconds in [
            (1, "task_ready", "a", None),
            (2, "attempt_started", "a", None),
            (3, "attempt_failed", "a", None),
            (6, "attempt_started", "a", None),
            (7, "attempt_suspended", "a", 2),
            (10, "model_call", "a", 1),
            (11, "attempt_suspended", "a", None),
            (11, "person_asked", "a/2", None),
            (20, "approval_approved", "a/2", None),
            (21, "attempt_started", "a", None),
        ]
    ]
    found = intervals("a", TaskState(kind="task", role="r"), events_by_path(history, {"a"})["a"], {1: 2}, now=22)
    assert [f"{span.activity} {span.end}" for span in found] == [
        *("queue 2", "failure 3", "backoff 5", "queue 6", "work 7", "limit 9"),
        *("work 11", "person 20", "queue 21", "work 22"),
    ]


def test_a_refused_answer_or_input_comes_back_in_its_own_form(shop):
    approval = shop.waiting("ask", "How good?")
    other = shop.waiting("ask", "And you?")
    typed = {"id": approval.id, "verdict": "answer", "answer": HOSTILE, "note": HOSTILE}
    refused = shop.http.post("/approvals", data=typed)
    assert (refused.status_code, fields(refused.text)["id"], other.run_id in refused.text) == (422, approval.id, False)
    assert (html.unescape(refused.text).count(HOSTILE), "<img" in refused.text) == (2, False)

    letter = f"{shop.ended('echo', {'needs': 'never'}).id}.1"
    refused = shop.http.post("/dead-letter", data={"id": letter, "action": "redrive", "input": "{parcel: 7}"})
    assert (refused.status_code, fields(refused.text)["id"]) == (422, letter)
    assert re.search('role="alert".*{parcel: 7}</textarea>', refused.text, re.S)
