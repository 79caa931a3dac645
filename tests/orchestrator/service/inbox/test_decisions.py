"""People approve, reject and answer the requests of runs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import redis

from rolemesh.testing import Harness, ScriptedModel, tool_call
from rolemesh_protocol.errors import Conflict, InvalidInput, NotFound
from rolemesh_protocol.inbox.events import FirstInThread
from tests.orchestrator.service.inbox.approval_mesh import asked, times_done, write_approval_mesh
from tests.support.processes import until


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("approvals")


@pytest.fixture(scope="module")
def model():
    return ScriptedModel()


@pytest.fixture(scope="module")
def mesh(folder, model):
    with Harness(write_approval_mesh(folder), models={"small": model}) as harness:
        yield harness


@pytest.fixture
def client(mesh):
    return mesh.client


def test_a_tool_waits_for_approval_only_when_its_rule_says_so_and_holds_no_worker(client, folder):
    run = client.submit("clerk", {"order": "large", "amount": "80"})
    request = asked(client, run)
    assert (request.kind, request.tool, request.role) == ("tool", "refund", "clerk")
    assert request.arguments == {"order": "large", "amount": 80}
    assert client.submit("clerk", {"order": "small", "amount": 50}).result(60) == "refunded 50"
    assert times_done(folder, "large") == 0
    with pytest.raises(InvalidInput, match="takes no answer"):
        client.answer(request.id, 1)
    decided = client.approve(request.id, by="first", note="fine")
    assert (decided.status, decided.by, decided.note) == ("approved", "first", "fine")
    assert run.result(60) == "refunded 80"
    assert client.approve(request.id, by="second") == decided
    with pytest.raises(Conflict, match="already approved, by first"):
        client.reject(request.id)
    with pytest.raises(NotFound):
        client.approve(request.id + "0")
    assert times_done(folder, "large") == 1


def test_of_opposite_decisions_at_once_one_stands(client, folder):
    run = client.submit("clerk", {"order": "raced"})
    request = asked(client, run)
    with ThreadPoolExecutor() as pool:
        yes, no = (pool.submit(decide, request.id) for decide in (client.approve, client.reject))
    assert {type(yes.exception()), type(no.exception())} == {type(None), Conflict}
    run.wait(60)
    assert times_done(folder, "raced") == (yes.exception() is None)


def test_an_expired_request_cannot_be_approved(client, folder):
    run = client.submit("clerk", {"order": "late", "tool": "hurried"})
    assert run.wait(60).error.code == "expired"
    (request,) = [event.details["approval"] for event in run.events() if event.type == "person_asked"]
    with pytest.raises(Conflict, match="already expired"):
        client.approve(request)
    assert times_done(folder, "late") == 0


def test_a_model_is_told_of_a_rejection_and_of_an_expiry(client, folder, model):
    calls = (tool_call(name, order="denied", amount=90) for name in ("refund", "hurried"))
    model.add(*calls, "Sorry.")
    run = client.submit("agent", "Refund me")
    client.reject(asked(client, run).id, note="outside the return window")
    assert run.result(60) == "Sorry."
    rejection, expiry = (chat.turns[-1].texts[0] for chat in model.chats[1:])
    assert "outside the return window" in rejection and "in time" in expiry
    assert times_done(folder, "denied") == 0


def test_each_item_is_its_own_question_with_a_checked_answer(client):
    run = client.submit("rate", ["a", "b"])
    until(lambda: run.status() == "waiting")
    requests = {each.question: each.id for each in client.approvals(run=run.id)}
    for wrong in (6, "5", None, True):
        with pytest.raises(InvalidInput, match="schema"):
            client.answer(requests["Rate a"], wrong)
    with pytest.raises(InvalidInput, match="schema"):
        client.approve(requests["Rate a"])
    client.answer(requests["Rate b"], 2)
    client.answer(requests["Rate b"], 2)
    with pytest.raises(Conflict):
        client.answer(requests["Rate b"], 3)
    assert run.status() == "waiting"
    client.answer(requests["Rate a"], 0)
    assert run.result(60) == [0, 2]


def test_rejecting_one_item_takes_back_the_other_questions(client):
    run = client.submit("rate", ["a", "b"])
    until(lambda: run.status() == "waiting")
    one, other = client.approvals(run=run.id)
    client.reject(one.id)
    assert run.wait(60).error.code == "rejected"
    assert client.approval(other.id).status == "cancelled"


@pytest.mark.parametrize(("verdict", "output"), [("approve", True), ("reject", False)])
def test_a_boolean_question_is_approved_or_rejected(client, verdict, output):
    run = client.submit("confirm", "Ship it?")
    getattr(client, verdict)(asked(client, run).id)
    assert run.result(60) is output


def test_an_expired_question_goes_to_on_error(client):
    assert client.submit("lapse").result(60) == "expired"


def test_approving_a_failure_tries_again_and_asks_anew(client, folder):
    run = client.submit("count", "mended")
    first = asked(client, run)
    assert (first.kind, first.role, first.arguments) == ("error", "counter", "mended")
    client.approve(first.id)
    second = asked(client, run)
    (folder / "mended").write_text("4")
    client.approve(first.id)
    assert client.approval(second.id).status == "pending"
    client.approve(second.id)
    assert (run.result(60), times_done(folder, "mended")) == (4, 3)


def test_an_answer_for_a_failure_must_be_what_the_role_returns(client):
    run = client.submit("count", "answered")
    request = asked(client, run)
    with pytest.raises(InvalidInput, match="integer"):
        client.answer(request.id, "many")
    client.answer(request.id, 9)
    assert run.result(60) == 9
    assert run.id not in [letter.run_id for letter in client.dead_letters()]


def test_rejecting_a_failure_leaves_a_dead_letter_to_redrive(client, folder):
    run = client.submit("count", "rejected")
    client.reject(asked(client, run).id)
    assert run.wait(60).error.code == "rejected"
    (letter,) = [letter for letter in client.dead_letters() if letter.run_id == run.id]
    (folder / "rejected").write_text("1")
    assert client.redrive(letter.id)[0].result(60) == 1


@pytest.mark.parametrize("workflow", ["clerk", "grandparent"])
def test_cancelling_takes_the_request_back_and_resuming_asks_again(client, folder, workflow):
    run = client.submit(workflow, {"order": workflow})
    first = asked(client, run)
    assert client.get(first.run_id).status() == run.status() == "waiting"
    run.cancel()
    assert run.wait(60).status == "cancelled"
    with pytest.raises(Conflict, match="already cancelled"):
        client.approve(first.id)
    run.resume()
    client.approve(asked(client, run).id)
    assert (run.result(60), times_done(folder, workflow)) == ("refunded 80", 1)


@pytest.mark.parametrize("job", [{"order": "overdue"}, {"hand_over": "hard"}])
def test_a_deadline_ends_a_wait_and_a_resumed_run_asks_again(client, job):
    run = client.submit("timed", job)
    for _ in range(2):
        assert run.wait(60).error.code == "deadline_exceeded"
        assert not list(client.approvals(run=run.id))
        run.resume()
    run.cancel()
    requests = [event.details["approval"] for event in run.events() if event.type == "person_asked"]
    assert len(set(requests)) == len(requests) > 0


def test_a_thread_keeps_its_order_past_runs_that_leave_the_line(client, folder):
    first = client.submit("clerk", {"hold": "go"}, thread="line")
    second, cancelled, late, last = (
        client.submit(workflow, {"order": f"line-{place}", "amount": 1}, thread="line")
        for place, workflow in enumerate(["parent", "clerk", "timed", "clerk"])
    )
    cancelled.cancel()
    assert "before its turn" in late.wait(60).error.message
    assert (cancelled.status(), second.status(), last.status()) == ("cancelled", "queued", "queued")
    (folder / "go").touch()
    last.result(60)
    assert first.info().ended_at <= second.info().started_at <= second.info().ended_at <= last.info().started_at
    assert [times_done(folder, f"line-{place}") for place in range(4)] == [1, 0, 0, 1]


def test_a_run_that_waits_lets_the_next_of_its_thread_start(client):
    first = client.submit("parent", {"order": "patient"}, thread="patient")
    assert client.submit("clerk", {}, thread="patient").result(60) == "by the clerk"
    client.approve(asked(client, first).id)
    assert first.result(60) == "refunded 80"


@pytest.mark.parametrize("workflow", ["clerk", "grandparent"])
def test_a_thread_that_is_handed_over_stays_with_a_person_until_released(client, workflow):
    first, second = (client.submit(workflow, job, thread=workflow) for job in ({"hand_over": "angry"}, {"turn": 2}))
    one, two = asked(client, first), asked(client, second)
    assert (one.kind, one.run_id, two.kind, two.arguments) == ("handover", first.id, "handover", {"turn": 2})
    assert "angry" in two.question and not any(step.task_id or step.child for step in second.steps())
    with pytest.raises(InvalidInput, match="needs an answer"):
        client.approve(one.id)
    client.answer(one.id, "by a person")
    assert first.result(60) == "by a person"
    if workflow == "clerk":
        client.reject(two.id, release=True)
    else:
        client.reject(two.id)
        assert client.release(workflow)
    assert second.wait(60).error.code == "rejected"
    assert client.submit(workflow, {}, thread=workflow).result(60) == "by the clerk"
    assert not client.release(workflow)


def test_a_turn_that_was_given_just_before_a_release_does_not_undo_it(mesh, client):
    ahead, run = (client.submit("clerk", job, thread="released") for job in ({"hold": "never"}, {}))
    until(lambda: list(run.events(follow=False)))
    with redis.from_url(mesh.redis_url) as store:
        store.xadd(
            "approvals:inbox",
            {"kind": FirstInThread.kind, "body": FirstInThread(run_id=run.id, handover="earlier").encode()},
        )
    assert asked(client, run).kind == "handover"
    ahead.cancel()
    assert not client.release("released")


def test_an_undo_that_hands_over_fails_instead_of_waiting_for_ever(client):
    run = client.submit("undone")
    assert run.wait(60).status == "failed"
    (letter,) = [letter for letter in client.dead_letters() if letter.run_id == run.id and letter.kind == "undo"]
    assert letter.code == "not_permitted" and "stuck" in letter.message


def test_retention_leaves_nothing_of_requests_or_threads(tmp_path):
    with Harness(write_approval_mesh(tmp_path, "retention: 1s")) as mesh, redis.from_url(mesh.redis_url) as store:
        client = mesh.client
        approved, handed, cancelled = (
            client.submit("parent", job, id=f"gone{place}", thread="gone")
            for place, job in enumerate([{"order": "a"}, {"order": "b"}, {"hand_over": "why"}])
        )
        client.approve(asked(client, approved).id)
        client.reject(asked(client, handed).id)
        asked(client, cancelled)
        cancelled.cancel()
        for letter in until(lambda: list(client.dead_letters())):
            client.discard(letter.id)
        kinds = ("run", "history", "family", "journal", "journals", "budget", "approvals", "thread", "handover")
        until(lambda: not [key for key in store.keys() if key.decode().split(":")[1] in kinds])  # noqa: SIM118
        assert not store.keys("*gone*") and not store.keys("approvals:runs*")
