"""Graphs and awkward data, through real processes and a real store."""

import signal

import pytest

from rolemesh import InvalidInput, RunFailed, TooLarge
from tests.support.cluster import Cluster, json_lines, write_project
from tests.support.processes import until

MESH = """
    name: graphs
    roles:
      actor: {handler: "actor:Actor", backoff: 10ms, retries: 1, breaker: false}
    workflows:
      one:
        steps:
          only: {role: actor}
        output: "{{ steps.only.output }}"
      each:
        steps:
          items: {role: actor, for_each: "{{ input }}"}
          join: {role: actor, input: {do: count, value: "{{ steps.items.output }}"}}
        output: "{{ steps.join.output }}"
      uneven:
        steps:
          short: {role: actor, input: {do: gated, value: "{{ input.short }}"}}
          first: {role: actor, input: {do: gated, value: "{{ input.long }}"}}
          second: {role: actor, input: {value: "{{ steps.first.output }}"}}
          join: {role: actor, input: {do: count, value: "{{ [steps.short.output, steps.second.output] }}"}}
        output: "{{ steps.join.output }}"
      branches:
        steps:
          left: {role: actor, input: {value: L}}
          right: {role: actor, when: "{{ input.right }}", input: {value: R}}
          strict: {role: actor, needs: [left, right], input: {value: 1}}
          lenient: {role: actor, needs: [left, right], run_if: any_succeeded, input: {value: 2}}
          orphan: {role: actor, needs: [right], run_if: any_succeeded, input: {value: 3}}
          always: {role: actor, run_if: always, input: {value: "{{ steps.right.output | default('none') }}"}}
      braces:
        steps:
          ask: {role: actor, input: {value: 'Answer {"action":"x"} to {{ input }}'}}
          again: {role: actor, input: {value: "{{ steps.ask.output }}"}}
        output: "{{ steps.again.output }}"
      bumpy:
        steps:
          retried: {role: actor, input: {do: flaky, value: "{{ input.value }}"}}
          redriven: {role: actor, input: {do: broken, file: "{{ input.file }}", value: "{{ input.value }}"}}
          join: {role: actor, input: {value: "{{ [steps.retried.output, steps.redriven.output] }}"}}
        output: "{{ steps.join.output }}"
"""

ACTOR = r"""
    import asyncio, sys
    from collections import Counter
    from pathlib import Path

    class Unprintable(Exception):
        def __str__(self):
            raise RuntimeError("no text")

    class NeedsTwo(Exception):
        def __init__(self, a, b):
            super().__init__(f"{a} and {b}")

    AWKWARD = {
        "unprintable": Unprintable(),
        "unpicklable": NeedsTwo("this", "that"),
        "surrogate": ValueError("half \ud83d and \x00"),
        "huge": ValueError("x" * 20_000_000),
        "exit": SystemExit(3),
        "interrupt": KeyboardInterrupt(),
        "cancelled": asyncio.CancelledError(),
        "group": ExceptionGroup("several", [KeyError("a"), OSError("b")]),
    }

    class Actor:
        async def __aenter__(self):
            self.calls, self.both = Counter(), asyncio.Barrier(2)
            self.server = await asyncio.start_server(self.serve, "127.0.0.1", 0)
            self.reader, self.writer = await asyncio.open_connection(*self.server.sockets[0].getsockname())
            self.turn = asyncio.Lock()

        async def __aexit__(self, *_):
            self.writer.close()
            self.server.close()

        async def serve(self, reader, writer):
            while await reader.read(1000):
                writer.write(b"HTTP/1.1 204 No Content\r\n\r\n")

        async def __call__(self, order, ctx):
            value = order.get("value")
            match order.get("do"):
                case "count":
                    self.calls[ctx.run_id] += 1
                    return {"got": value, "calls": self.calls[ctx.run_id]}
                case "gated":
                    while not Path(value).exists():
                        await asyncio.sleep(0.01)
                case "flaky" if ctx.attempt == 1:
                    raise ConnectionError
                case "broken" if not Path(order["file"]).exists():
                    raise ConnectionError
                case "text":
                    return order.get("letter", "x") * value
                case "python":
                    return {"nan": [float("nan")], "set": {1}, "bytes": b"x", "object": object()}[value]
                case "raise":
                    raise AWKWARD[value]
                case "http":
                    await self.both.wait()
                    async with self.turn:
                        self.writer.write(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
                        return (await self.reader.readuntil(b"\r\n\r\n")).decode().split()[1]
            return value
"""

EXACT = {"id": 130775545883395173, "xs": [], "s": "\ud83d", "o": {}, "f": 1.0, "n": None, "t": "123", "zh": "卡"}


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    with Cluster(write_project(tmp_path_factory.mktemp("graphs"), MESH, actor=ACTOR)) as cluster:
        cluster.started = cluster.up()
        yield cluster


def output(mesh, workflow, given):
    return mesh.client.submit(workflow, given).result(60)


def failure(mesh, given):
    run = mesh.client.submit("one", given)
    with pytest.raises(RunFailed) as caught:
        run.result(60)
    return caught.value.error, run.steps()[0]


@pytest.mark.parametrize("values", [[], ["x"]])
def test_the_step_after_a_tiny_for_each_runs_once_with_a_list(mesh, values):
    assert output(mesh, "each", [{"value": value} for value in values]) == {"got": values, "calls": 1}


def test_a_join_runs_once_after_both_branches_though_a_reply_arrives_twice(mesh, tmp_path):
    short, long = tmp_path / "short", tmp_path / "long"
    run = mesh.client.submit("uneven", {"short": str(short), "long": str(long)})
    until(lambda: mesh.role("actor").running == 2)
    mesh.started["orchestrator"].signal(signal.SIGSTOP)
    try:
        short.touch()
        (reply,) = until(lambda: [e for _, e in mesh.redis.xrange(mesh.keys.inbox) if e[b"kind"] == b"replied"])
        mesh.redis.xadd(mesh.keys.inbox, reply)
    finally:
        mesh.started["orchestrator"].signal(signal.SIGCONT)
    until(lambda: not mesh.client.status().inbox)
    assert {step.path for step in run.steps() if step.attempts} == {"short", "first"}
    long.touch()
    assert run.result(60) == {"got": [str(short), str(long)], "calls": 1}


def test_every_step_ends_in_a_stated_way_when_a_branch_is_skipped(mesh):
    run = mesh.client.submit("branches", {"right": False})
    assert run.result(60)["always"] == "none"
    assert {step.path: step.status for step in run.steps()} == {
        **dict.fromkeys(["left", "lenient", "always"], "succeeded"),
        **dict.fromkeys(["right", "strict", "orphan"], "skipped"),
    }


def test_braces_in_a_template_and_in_data_arrive_unchanged(mesh):
    assert output(mesh, "braces", "{{ 7*7 }}") == 'Answer {"action":"x"} to {{ 7*7 }}'


def test_json_values_come_back_exactly_through_retry_redrive_and_join(mesh, tmp_path):
    run = mesh.client.submit("bumpy", {"value": EXACT, "file": str(tmp_path / "fixed")})
    assert run.wait(60).status == "failed"
    (letter,) = [letter for letter in mesh.client.dead_letters() if letter.run_id == run.id]
    assert repr(letter.envelope["payload"]["value"]) == repr(EXACT)
    (tmp_path / "fixed").touch()
    mesh.client.redrive(letter.id)
    assert repr(run.result(60)) == repr([EXACT, EXACT])
    assert repr(json_lines(mesh.cli("wait", run.id, "--json").stdout)[0]["output"]) == repr([EXACT, EXACT])


@pytest.mark.parametrize("kind", ["nan", "set", "bytes", "object"])
def test_an_output_that_json_cannot_hold_is_a_clear_error(mesh, kind):
    error, _ = failure(mesh, {"do": "python", "value": kind})
    assert error.code == "invalid_output"
    assert "JSON cannot hold" in error.message


def test_an_input_that_json_cannot_hold_is_refused(mesh):
    with pytest.raises(InvalidInput, match="JSON cannot hold"):
        mesh.client.submit("one", {"value": float("inf")})


@pytest.mark.parametrize(("results", "size"), [(1, 10_000_000), (100, 100_000)])
def test_large_results_reach_a_join_by_reference(mesh, results, size):
    letters = [chr(0x41 + index % 26) for index in range(results)]
    joined = output(mesh, "each", [{"do": "text", "letter": letter, "value": size} for letter in letters])
    assert joined == {"got": [letter * size for letter in letters], "calls": 1}


def test_a_large_payload_stays_out_of_its_envelope(mesh, tmp_path):
    order = {"do": "broken", "file": str(tmp_path / "never"), "value": "x" * 100_000}
    _, step = failure(mesh, order)
    (listed,) = [letter for letter in mesh.client.dead_letters() if letter.id == step.task_id]
    assert listed.envelope["payload_ref"]
    assert not listed.envelope.get("payload")
    assert mesh.client.dead_letter(listed.id).envelope["payload"] == order


def test_past_the_cap_is_too_large_and_not_retried(mesh):
    error, step = failure(mesh, {"do": "text", "value": 17 * 2**20})
    assert (error.code, step.attempts) == ("too_large", 1)
    assert "16 MiB" in error.message
    with pytest.raises(TooLarge, match="16 MiB"):
        mesh.client.submit("one", "x" * 17 * 2**20)


def test_too_many_items_are_refused_before_any_runs(mesh):
    run = mesh.client.submit("each", [0] * 100_001)
    error = run.wait(60).error
    assert error.code == "too_large"
    assert "100,000" in error.message
    assert not any(step.attempts for step in run.steps())


@pytest.mark.parametrize(
    ("kind", "said"),
    [
        ("unprintable", "Unprintable"),
        ("unpicklable", "this and that"),
        ("surrogate", "half"),
        ("huge", "ValueError: xxx"),
        ("exit", "SystemExit"),
        ("interrupt", "KeyboardInterrupt"),
        ("cancelled", "CancelledError"),
        ("group", "several"),
    ],
)
def test_an_awkward_exception_makes_a_readable_dead_letter(mesh, kind, said):
    error, step = failure(mesh, {"do": "raise", "value": kind})
    letter = mesh.client.dead_letter(step.task_id)
    assert error.code == letter.code == "handler_error"
    assert said in letter.message
    assert len(letter.message.encode()) < 3000
    assert [bool(attempt.traceback) for attempt in letter.attempts] == [True, True]
    assert mesh.started["actor"].status is None


def test_async_tasks_share_one_connection_on_one_long_lived_loop(mesh):
    for _ in range(2):
        assert output(mesh, "each", [{"do": "http"}] * 2)["got"] == ["204", "204"]
