"""A handler, tool or guard that is bound, wrapped or decorated is called rightly, or refused when it is loaded."""

import asyncio
import functools
import threading
from contextlib import AsyncExitStack
from functools import partial, wraps
from pathlib import Path
from unittest.mock import AsyncMock, Mock

import pytest
from pydantic import BaseModel, Field, SecretStr, validate_call

from rolemesh import Context, Verdict
from rolemesh_agents.functions.calling import call_function
from rolemesh_agents.guards.runner import GuardFunction
from rolemesh_agents.roles.handler import Handler
from rolemesh_agents.tools.functions import FunctionTool
from rolemesh_protocol.errors import InvalidInput, InvalidMesh

CTX = "the context"


def double(number: int):
    return 2 * number


async def double_later(number: int):
    return 2 * number


def scale(factor: int, number: int):
    return factor * number


def affine(factor: int, number: int, offset: int):
    return factor * number + offset


def with_context(context: Context, number: int, /):
    assert context is CTX
    return 2 * number


def transparent(function):
    return wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


def by_position(function):
    return wraps(function)(lambda *args: function(*args))


def by_name(function):
    return wraps(function)(lambda **kwargs: function(**kwargs))


def unawaited(function):
    @wraps(function)
    async def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def authorised(function):
    @wraps(function)
    def wrapper(ctx, *args, tries=3, **kwargs):
        assert (ctx, tries) == (CTX, 3)
        return function(*args, **kwargs)

    return wrapper


class Scaler:
    @transparent
    def method(self, number: int):
        return 2 * number

    def __call__(self, factor: int, number: int):
        return factor * number

    twice = functools.partialmethod(__call__, factor=2)


class Decorator:
    def __init__(self, function):
        functools.update_wrapper(self, function)

    def __call__(self, *args, **kwargs):
        return self.__wrapped__(*args, **kwargs)


FORMS = {
    "partial by position": partial(scale, 2),
    "partial by name": partial(scale, factor=2),
    "nested partial": partial(functools.update_wrapper(partial(affine, offset=0), affine), factor=2),
    "wrapped partial": transparent(partial(scale, factor=2)),
    "partial of a wrapper": partial(transparent(scale), factor=2),
    "partial of an instance": partial(Scaler(), factor=2),
    "partialmethod": Scaler().twice,
    "bound method": Scaler().method,
    "sync around async": transparent(double_later),
    "async that does not await": unawaited(double_later),
    "wrapper with only *args": by_position(with_context),
    "wrapper with only **kwargs": by_name(double),
    "wrapper that supplies an argument": transparent(wraps(scale)(lambda number: scale(2, number))),
    "wrapper that takes ctx": authorised(double),
    "decorator class": Decorator(double),
    "lru_cache": functools.lru_cache(double),
    "validate_call": validate_call(double),
    "positional only": with_context,
}


async def handle(target, value):
    handler = Handler("roles:target", Path(), target)
    call = partial(await handler.build(AsyncExitStack()), handler.input.load(value), CTX)
    return await call_function(call, is_async=handler.is_async, threads=None)


async def use(tool, arguments):
    _, run = await tool.bind(arguments)
    return await run(CTX)


@pytest.mark.parametrize("target", FORMS.values(), ids=FORMS)
def test_each_form_gets_its_typed_input_as_a_handler_and_as_a_tool(target):
    assert asyncio.run(handle(target, "21")) == 42
    tool = FunctionTool("tool", target, None)
    assert list(asyncio.run(tool.schema()).parameters["properties"]) == ["number"]
    assert asyncio.run(use(tool, {"number": "21"})) == 42


class Static:
    @staticmethod
    def __call__(number: int):
        return 2 * number


@pytest.mark.parametrize(
    "target",
    [
        lambda *args, **kwargs: double(*args, **kwargs),
        lambda ctx, *args: double(*args),
        wraps(double)(lambda value: double(value)),
        wraps(lambda: None)(lambda value=None: double(value)),
        Static,
        Mock(side_effect=double),
        AsyncMock(side_effect=double),
    ],
)
def test_a_handler_that_does_not_name_its_input_still_gets_it(target):
    assert asyncio.run(handle(target, 21)) == 42


def test_what_a_partial_binds_is_hidden_from_the_model_and_fixed():
    def orders(status: str, tenant: str, api_key: str, **options):
        """List this tenant's orders."""
        return tenant

    tool = FunctionTool("orders", partial(orders, tenant="acme", api_key="sample-key"), None)
    schema = asyncio.run(tool.schema())
    assert (schema.description, list(schema.parameters["properties"])) == ("List this tenant's orders.", ["status"])
    assert asyncio.run(tool.bind({"status": "open"}))[0] == {"status": "open"}
    assert asyncio.run(use(tool, {"status": "open"})) == "acme"
    with pytest.raises(InvalidInput, match="tenant: Extra inputs"):
        asyncio.run(use(tool, {"status": "open", "tenant": "other"}))


def test_an_approver_sees_every_argument_but_a_secret():
    class Payment(BaseModel):
        amount: int = Field(exclude=True)

    def pay(payment: Payment, pin: SecretStr, note: str = "none"):
        return [payment.amount, pin.get_secret_value()]

    tool, arguments = FunctionTool("pay", pay, None), {"payment": {"amount": 900}, "pin": "1234"}
    assert asyncio.run(tool.bind(arguments))[0] == {"payment": {"amount": 900}, "pin": "**********", "note": "none"}
    assert asyncio.run(use(tool, arguments)) == [900, "1234"]


def test_a_guard_is_called_as_a_handler_is():
    def too_long(ctx, most: int, text: str):
        return Verdict(action="block", reason=ctx) if len(text) > most else None

    guard = GuardFunction(partial(too_long, most=3))
    assert [asyncio.run(guard(text, CTX))["reason"] for text in ("abc", "abcd")] == ["", CTX]


@pytest.mark.parametrize(
    ("load", "target", "said"),
    [
        (partial(Handler, "roles:target", Path()), lambda **kwargs: 1, "no parameter for its input"),
        (partial(Handler, "roles:target", Path()), partial(Scaler), "partial of a class"),
        (partial(Handler, "roles:target", Path()), partial(double, 1, 2), "more arguments"),
        (partial(Handler, "roles:target", Path()), partial(double, nmber=1), "no such parameter"),
        (partial(FunctionTool, "tool", description=None), lambda *args, **kwargs: 1, "functools.wraps"),
        (GuardFunction, scale, "also needs number"),
    ],
)
def test_what_cannot_be_called_rightly_is_refused(load, target, said):
    with pytest.raises(InvalidMesh, match=said):
        load(target)


def test_a_coroutine_that_a_wrapper_returns_after_a_cancellation_does_not_start():
    cancelled, started = threading.Event(), []

    async def write():
        started.append(True)

    async def cancel():
        call = call_function(
            lambda: cancelled.wait(30) and write(), is_async=False, threads=None, on_cancel=cancelled.set
        )
        task = asyncio.create_task(call)
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    assert asyncio.run(cancel()) and not started
