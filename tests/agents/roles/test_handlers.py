"""The forms that a handler may take, and what its type hints enforce."""

import asyncio
import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import date

import pytest
from pydantic import BaseModel, Field

from rolemesh import Context, PermanentError, Result, RetryableError, RunFailed
from rolemesh.testing import Harness
from rolemesh_agents.roles.handler import Handler
from rolemesh_protocol.errors import InvalidMesh
from tests.support.cluster import write_project


class Order(BaseModel):
    number: int
    due: date = Field(alias="dueOn")


@dataclass
class Receipt:
    number: int
    weekday: int


def typed(order: Order) -> Receipt:
    return Receipt(order.number, order.due.isoweekday())


def passes_on(order: Order) -> Order:
    return order


def wrong_at_first(value, ctx) -> int:
    return "many" if ctx.attempt <= value else ctx.attempt


async def annotated(notes) -> Result[list[int]]:
    return Result(**notes)


def context_first(context: Context, value: int):
    return [context.step, context.attempt, value]


def takes_nothing():
    return threading.current_thread().name


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


@logged
async def decorated(value: int) -> int:
    return value + 1


def scaled(factor: int, value: int) -> int:
    return factor * value


KEYS = []


def failing(kind, ctx):
    KEYS.append(ctx.idempotency_key)
    raise {"permanent": PermanentError("no"), "retryable": RetryableError("no", after=0), "other": StopIteration()}[
        kind
    ]


MEETING = threading.Barrier(3)


def meets(_):
    return MEETING.wait(30)


class Counting:
    def __init__(self):
        self.calls = 0

    async def __call__(self, _):
        self.calls += 1
        return self.calls


HANDLERS = {
    handler.__name__.lower(): handler
    for handler in (typed, passes_on, wrong_at_first, annotated, context_first, takes_nothing, decorated)
} | {"failing": failing, "meets": meets, "counting": Counting, "partial": functools.partial(scaled, 3)}


def harness(folder, handlers):
    roles = ", ".join(f"{name}: {{handler: 'absent:{name}'}}" for name in handlers)
    return Harness(write_project(folder, f"{{name: handlers, roles: {{{roles}}}}}"), handlers=handlers)


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    with harness(tmp_path_factory.mktemp("handlers"), HANDLERS) as running:
        yield running


@pytest.mark.parametrize(
    ("role", "given", "expected"),
    [
        ("typed", {"number": 7, "dueOn": "2024-01-31"}, {"number": 7, "weekday": 3}),
        ("passes_on", {"number": 7, "dueOn": "2024-01-31"}, {"number": 7, "dueOn": "2024-01-31"}),
        ("context_first", 5, ["context_first", 1, 5]),
        ("takes_nothing", "ignored", "takes_nothing_0"),
        ("decorated", 1, 2),
        ("partial", 2, 6),
        ("wrong_at_first", 1, 2),
    ],
)
def test_each_form_of_handler_runs(mesh, role, given, expected):
    assert mesh.call(role, given).output == expected


@pytest.mark.parametrize(
    ("role", "given", "code", "said", "attempts"),
    [
        ("typed", {"number": "seven"}, "invalid_input", "number: .* integer.*; dueOn: Field required", 1),
        ("wrong_at_first", 9, "invalid_output", "valid integer", 3),
        ("annotated", {"output": ["x"]}, "invalid_output", "valid integer", 3),
        ("annotated", {"output": [], "confidence": 1.5}, "invalid_output", "confidence", 3),
        ("failing", "permanent", "handler_error", ": no$", 1),
        ("failing", "retryable", "handler_error", ": no$", 3),
        ("failing", "other", "handler_error", "StopIteration", 3),
    ],
)
def test_a_failure_has_its_code_and_is_retried_only_if_that_could_help(mesh, role, given, code, said, attempts):
    with pytest.raises(RunFailed, match=said) as caught:
        mesh.call(role, given)
    assert (caught.value.code, mesh.client.get(caught.value.run.id).steps()[0].attempts) == (code, attempts)


def test_a_result_carries_its_notes(mesh):
    notes = {"output": [1], "confidence": 0.25, "evidence": [{"page": 2}], "summary": "one", "warnings": ["thin"]}
    result = mesh.call("annotated", notes)
    assert {name: getattr(result, name) for name in notes} == notes


def test_the_idempotency_key_is_the_same_for_each_attempt_of_one_task(mesh):
    KEYS.clear()
    for _ in range(2):
        with pytest.raises(RunFailed):
            mesh.call("failing", "retryable")
    assert [KEYS[0]] * 3 + [KEYS[3]] * 3 == KEYS
    assert KEYS[0] != KEYS[3]


def test_sync_handlers_run_at_the_same_time(mesh):
    with ThreadPoolExecutor(3) as threads:
        assert {result.output for result in threads.map(mesh.call, ["meets"] * 3)} == {0, 1, 2}


def test_a_class_is_built_once(mesh):
    assert [mesh.call("counting").output for _ in range(3)] == [1, 2, 3]


def test_context_managers_are_entered_before_work_and_left_at_the_end(tmp_path):
    seen = []

    class Awaited:
        async def __aenter__(self):
            self.loop = asyncio.get_running_loop()

        async def __aexit__(self, *_):
            seen.append("async")

        async def __call__(self, _):
            return self.loop is asyncio.get_running_loop()

    class Plain(ExitStack):
        def __enter__(self):
            self.entered = bool(self.callback(seen.append, "sync"))

        def __call__(self, _):
            return self.entered

    with harness(tmp_path, {"awaited": Awaited, "plain": Plain}) as mesh:
        assert (mesh.call("awaited").output, mesh.call("plain").output, seen) == (True, True, [])
    assert sorted(seen) == ["async", "sync"]


def generator(value):
    yield value


def opaque(value: threading.Thread): ...


def unresolved(value: "Missing"): ...  # noqa: F821


@pytest.mark.parametrize(
    ("target", "said"),
    [
        (scaled, "also needs value"),
        (generator, "is a generator"),
        (opaque, "cannot be checked"),
        (unresolved, "Missing"),
        (Receipt, "__call__"),
        ("text", "must be a function"),
    ],
)
def test_what_cannot_be_a_handler_is_refused_with_the_reason(tmp_path, target, said):
    with pytest.raises(InvalidMesh, match=said):
        Handler("roles:target", tmp_path, target)
