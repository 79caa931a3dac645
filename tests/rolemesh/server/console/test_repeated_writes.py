"""The API, the console and the command line each list the writes that an action would repeat, and need a yes."""

import io
import json
from dataclasses import dataclass
from uuid import uuid4

import pytest

from tests.rolemesh.cli.conftest import cli  # noqa: F401 - a fixture
from tests.rolemesh.server.api.served_api import at
from tests.rolemesh.server.console.test_pages import fields, get, words
from tests.support.processes import until

ACTIONS = ("redrive", "resume", "approve")


@dataclass
class Repeat:
    """An action that would charge the card a second time, as each of the three interfaces takes it."""

    card: str
    api: tuple[str, dict]
    form: tuple[str, dict]
    command: list[str]


def prepare(shop, action):
    card = uuid4().hex
    if action == "redrive":
        id = f"{shop.ended('pay', {'card': card, 'address': 'nowhere'}).id}.1"
        corrected = json.dumps({"card": card})
        form = "/dead-letter", {"id": id, "action": "redrive", "input": corrected}
        api = at("dead-letters", id, "redrive"), {"input": {"card": card}}
        return Repeat(card, api, form, ["dead-letters", "redrive", id, "--input", corrected])
    if action == "resume":
        id = shop.ended("split", {"card": card}).id
        return Repeat(card, (at("runs", id, "resume"), {}), ("/run/resume", {"id": id}), ["runs", "resume", id])
    id = shop.waiting("split_and_ask", {"card": card}).id
    form = "/approvals", {"id": id, "verdict": "approve"}
    return Repeat(card, (at("approvals", id, "approve"), {}), form, ["approvals", "approve", id])


@pytest.fixture
def command(cli, shop, monkeypatch):  # noqa: F811
    """`typed` is what a person types at a terminal. Without it there is no terminal."""
    monkeypatch.setenv("ROLEMESH_REDIS_URL", shop.redis_url)

    def run(*words, typed=None):
        stdin = io.StringIO(typed)
        stdin.isatty = lambda: typed is not None
        monkeypatch.setattr("sys.stdin", stdin)
        return cli(*words, "--mesh", shop.folder / "mesh.yaml")

    return run


@pytest.mark.parametrize("action", ACTIONS)
def test_the_api_answers_409_with_the_writes_until_it_is_told_to_repeat_them(shop, action):
    repeat = prepare(shop, action)
    path, body = repeat.api
    refused = shop.http.post(path, json=body)
    assert (refused.status_code, refused.json()["code"], shop.charges(repeat.card)) == (409, "conflict", 1)
    assert [repeat.card in write for write in refused.json()["writes"]] == [True]
    shop.http.post(path, json=body | {"repeat_writes": True}).raise_for_status()
    until(lambda: shop.charges(repeat.card) == 2)


@pytest.mark.parametrize("action", ACTIONS)
def test_the_console_shows_the_writes_and_a_confirming_button(shop, action):
    repeat = prepare(shop, action)
    path, form = repeat.form
    asked = shop.http.post(path, data=form)
    assert (asked.status_code, repeat.card in words(asked.text), shop.charges(repeat.card)) == (409, True, 1)
    shop.http.post(path, data=fields(asked.text)).raise_for_status()
    until(lambda: shop.charges(repeat.card) == 2)


@pytest.mark.parametrize("action", ACTIONS)
def test_a_command_needs_yes_without_a_terminal(shop, command, action):
    repeat = prepare(shop, action)
    refused = command(*repeat.command)
    assert (refused.status, repeat.card in refused.err, "--yes" in refused.err) == (2, True, True)
    assert shop.charges(repeat.card) == 1
    done = command(*repeat.command, "--yes")
    assert (done.status, repeat.card in done.err) == (0, True)
    until(lambda: shop.charges(repeat.card) == 2)


def test_a_command_asks_on_a_terminal(shop, command):
    repeat = prepare(shop, "redrive")
    declined = command(*repeat.command, typed="n\n")
    assert (declined.status, repeat.card in declined.err, shop.charges(repeat.card)) == (1, True, 1)
    assert command(*repeat.command, typed="y\n").status == 0
    until(lambda: shop.charges(repeat.card) == 2)


def test_saying_yes_or_sending_the_old_input_corrects_nothing(shop):
    order = {"card": "unchanged", "address": "nowhere"}
    run = shop.ended("pay", order)
    for body in ({"repeat_writes": True}, {"input": order}):
        shop.http.post(at("dead-letters", f"{run.id}.1", "redrive"), json=body).raise_for_status()
        assert run.wait(60).error.message == "no such address"
    assert shop.charges("unchanged") == 1


def test_a_yes_for_a_group_covers_only_the_writes_that_were_shown(shop):
    shop.client.discard(*(letter.id for letter in shop.client.dead_letters()))
    shop.ended("pack", {"needs": "boxes", "card": "later"})
    plain = shop.ended("echo", {"needs": "boxes"})
    unseen = shop.ended("pack", {"needs": "boxes", "card": "unseen"})
    (shop.folder / "boxes").touch()
    whole_group = fields(get(shop, "/dead-letters")) | {"action": "redrive"}
    first_two = whole_group | {"until": shop.client.dead_letter(f"{plain.id}.1").at}

    asked = shop.http.post("/dead-letters", data=first_two).text
    assert ("1 of 2 runs were redriven" in asked, "later" in asked, "unseen" in asked) == (True, True, False)
    assert (plain.result(60), shop.charges("later")) == ({"needs": "boxes"}, 1)

    again = shop.http.post("/dead-letters", data=whole_group | {"shown": fields(asked)["shown"]}).text
    assert ("later" in again, "unseen" in again) == (False, True)
    until(lambda: shop.charges("later") == 2)
    assert ([letter.run_id for letter in shop.client.dead_letters()], shop.charges("unseen")) == ([unseen.id], 1)


def test_a_yes_does_not_cover_other_writes_of_the_same_action(shop):
    id = f"{shop.ended('pay', {'card': 'first', 'address': 'nowhere'}).id}.1"
    asked = shop.http.post("/dead-letter", data={"id": id, "action": "redrive", "input": '{"card": "third"}'})
    (run,) = shop.client.redrive(id, input={"card": "second", "address": "nowhere"}, repeat_writes=True)
    run.wait(60)
    again = shop.http.post("/dead-letter", data=fields(asked.text))
    assert (again.status_code, "second" in words(again.text), shop.charges("third")) == (409, True, 0)


def test_resuming_a_run_that_failed_its_input_schema_keeps_its_error(shop):
    run = shop.ended("typed", "seven")
    error = run.info().error
    assert error.code == "invalid_input"
    for path, request in ((at("runs", run.id, "resume"), {}), ("/run/resume", {"data": {"id": run.id}})):
        assert shop.http.post(path, **request).status_code < 500
        assert run.wait(60).error == error
