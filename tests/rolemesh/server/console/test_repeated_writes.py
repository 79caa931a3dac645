"""The API, the console and the command line each list the writes that an action would repeat, and need a yes."""

import io
import json
import re
from dataclasses import dataclass
from uuid import uuid4

import pytest

from tests.rolemesh.cli.conftest import cli  # noqa: F401 - a fixture
from tests.rolemesh.server.api.served_api import at
from tests.rolemesh.server.console.test_pages import fields, words
from tests.support.processes import until

ACTIONS = ("redrive", "resume", "approve")


@dataclass
class Repeat:
    """An action that would charge the card a second time, as each of the three interfaces takes it."""

    card: str
    api: tuple[str, dict]
    form: tuple[str, dict]
    command: list[str]


def prepare(console, action):
    card = uuid4().hex
    if action == "redrive":
        id = f"{console.ended('pay', {'card': card, 'address': 'nowhere'}).id}.1"
        corrected = json.dumps({"card": card})
        form = f"/dead-letter/correct?id={id}", {"input:mode": "json", "input": corrected}
        api = at("dead-letters", id, "redrive"), {"input": {"card": card}}
        return Repeat(card, api, form, ["dead-letters", "redrive", id, "--input", corrected])
    if action == "resume":
        id = console.ended("split", {"card": card}).id
        return Repeat(card, (at("runs", id, "resume"), {}), ("/run/resume", {"id": id}), ["runs", "resume", id])
    id = console.waiting("split_and_ask", {"card": card}).id
    form = "/approvals", {"id": id, "verdict": "approve"}
    return Repeat(card, (at("approvals", id, "approve"), {}), form, ["approvals", "approve", id])


def confirmed(form, asked):
    """Return the form as the confirming button sends it."""
    return form | {"shown": re.search('name="shown" value="(.*?)"', asked.text)[1]}


@pytest.fixture
def command(cli, console, monkeypatch):  # noqa: F811
    """`typed` is what a person types at a terminal. Without it there is no terminal."""
    monkeypatch.setenv("ROLEMESH_REDIS_URL", console.redis_url)

    def run(*words, typed=None):
        stdin = io.StringIO(typed)
        stdin.isatty = lambda: typed is not None
        monkeypatch.setattr("sys.stdin", stdin)
        return cli(*words, "--mesh", console.folder / "mesh.yaml")

    return run


@pytest.mark.parametrize("action", ACTIONS)
def test_the_api_answers_409_with_the_writes_until_it_is_told_to_repeat_them(console, action):
    repeat = prepare(console, action)
    path, body = repeat.api
    refused = console.http.post(path, json=body)
    assert (refused.status_code, refused.json()["code"], console.charges(repeat.card)) == (409, "conflict", 1)
    assert [repeat.card in write for write in refused.json()["writes"]] == [True]
    console.http.post(path, json=body | {"repeat_writes": True}).raise_for_status()
    until(lambda: console.charges(repeat.card) == 2)


@pytest.mark.parametrize("action", ACTIONS)
def test_the_console_shows_the_writes_and_a_confirming_button(console, action):
    repeat = prepare(console, action)
    path, form = repeat.form
    asked = console.http.post(path, data=form)
    assert (asked.status_code, repeat.card in words(asked.text), console.charges(repeat.card)) == (409, True, 1)
    console.http.post(path, data=confirmed(form, asked)).raise_for_status()
    until(lambda: console.charges(repeat.card) == 2)


@pytest.mark.parametrize("action", ACTIONS)
def test_a_command_needs_yes_without_a_terminal(console, command, action):
    repeat = prepare(console, action)
    refused = command(*repeat.command)
    assert (refused.status, repeat.card in refused.err, "--yes" in refused.err) == (2, True, True)
    assert console.charges(repeat.card) == 1
    done = command(*repeat.command, "--yes")
    assert (done.status, repeat.card in done.err) == (0, True)
    until(lambda: console.charges(repeat.card) == 2)


def test_a_command_asks_on_a_terminal(console, command):
    repeat = prepare(console, "redrive")
    declined = command(*repeat.command, typed="n\n")
    assert (declined.status, repeat.card in declined.err, console.charges(repeat.card)) == (1, True, 1)
    assert command(*repeat.command, typed="y\n").status == 0
    until(lambda: console.charges(repeat.card) == 2)


def test_saying_yes_or_sending_the_old_input_corrects_nothing(console):
    order = {"card": "unchanged", "address": "nowhere"}
    run = console.ended("pay", order)
    for body in ({"repeat_writes": True}, {"input": order}):
        console.http.post(at("dead-letters", f"{run.id}.1", "redrive"), json=body).raise_for_status()
        assert run.wait(60).error.message == "no such address"
    assert console.charges("unchanged") == 1


def test_a_yes_for_a_group_covers_only_the_writes_that_were_shown(console):
    console.client.discard(*(letter.id for letter in console.client.dead_letters()))
    runs = [console.ended("pack", {"needs": "boxes", "card": card}) for card in ("shown", "unseen")]
    (console.folder / "boxes").touch()
    chosen = {"action": "redrive", "id": [f"{run.id}.1" for run in runs]}
    review = console.http.post("/dead-letters/review", data=chosen).text
    assert "charge" in words(review) and console.charges("shown") == 1

    reviewed = json.loads(fields(review)["reviewed"])
    next(each for each in reviewed if f"{runs[1].id}.1" in each["times"])["writes"] = []
    outcome = console.http.post("/dead-letters", data={"action": "redrive", "reviewed": json.dumps(reviewed)}).text
    assert "Redrove 1 run. Skipped 1: the writes that it would repeat have changed" in words(outcome)
    until(lambda: console.charges("shown") == 2)
    assert ([letter.run_id for letter in console.client.dead_letters()], console.charges("unseen")) == ([runs[1].id], 1)


def test_a_yes_does_not_cover_other_writes_of_the_same_action(console):
    id = f"{console.ended('pay', {'card': 'first', 'address': 'nowhere'}).id}.1"
    path = f"/dead-letter/correct?id={id}"
    form = {"input:mode": "json", "input": '{"card": "third"}'}
    asked = console.http.post(path, data=form)
    (run,) = console.client.redrive(id, input={"card": "second", "address": "nowhere"}, repeat_writes=True)
    run.wait(60)
    again = console.http.post(path, data=confirmed(form, asked))
    assert (again.status_code, "second" in words(again.text), console.charges("third")) == (409, True, 0)


def test_resuming_a_run_that_failed_its_input_schema_keeps_its_error(console):
    run = console.ended("typed", "seven")
    error = run.info().error
    assert error.code == "invalid_input"
    for path, request in ((at("runs", run.id, "resume"), {}), ("/run/resume", {"data": {"id": run.id}})):
        assert console.http.post(path, **request).status_code < 500
        assert run.wait(60).error == error


def test_a_command_prints_the_runs_that_go_on_even_if_another_is_declined(console, command):
    repeating = console.ended("pack", {"needs": "crates", "card": "declined"})
    harmless = console.ended("pay", {"card": "replayed", "address": "nowhere"})
    done = command("dead-letters", "redrive", f"{repeating.id}.1", f"{harmless.id}.1", typed="n\n")
    assert (done.status, done.out.split()[0], "declined" in done.err) == (1, harmless.id, True)
    harmless.wait(60)
    assert (console.charges("declined"), console.charges("replayed")) == (1, 1)
