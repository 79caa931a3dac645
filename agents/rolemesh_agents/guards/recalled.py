"""Put recalled text before the role's input guards.

A guard expects a value like the role's input. An earlier input of that form is given to it whole. Any other text,
such as an answer, a summary or an item of memory, is put in the place of the text of the task's own input.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import structlog

from rolemesh_agents.guards.injection import find_injection
from rolemesh_agents.guards.verdict import Verdict
from rolemesh_agents.models.text import words_of
from rolemesh_agents.roles.context import Context
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.conversion.declared_type import ANY_JSON, DeclaredType
from rolemesh_protocol.errors import InvalidInput
from rolemesh_protocol.mesh.model import Guard
from rolemesh_protocol.messages.waits import Delegation

if TYPE_CHECKING:
    from rolemesh_agents.roles.attempt import Calls

log = structlog.get_logger()

TO_SCREEN = "to_screen"
"""Marks a journalled read whose text the guards have to see. Without it, the read was made before the role had them,
or by release 0.1.0. Its text has been used as it is, and the calls that were recorded after it must still match."""

_Path = tuple[str | int, ...]
_Ask = Callable[[Any], Awaitable[Verdict | None]]
"""Gives a guard's verdict, or None if the guard cannot take a value of that form."""

_WRONG_FORM = (InvalidInput, TypeError, LookupError, AttributeError, ValueError)
"""What a function raises on a value that it was not written for."""

_MOST_FIELDS = 8
_PROBE = "Thanks"
_NO_VERDICT = Verdict(action="block", reason="the guard failed")


class _Stopped(Exception):
    """A guard has not let the value pass."""


async def screen(calls: "Calls", values: Sequence[Any]) -> list[Any]:
    """Each value as the guards let it pass, or None. No failure and no question: either would meet every later run."""
    passed = list(values)
    for guard in calls.kit.role.guards.on("input"):
        before = passed
        if not any(value is not None for value in passed):
            break
        if guard.check:
            passed = [None if find_injection(value) else value for value in passed]
        elif guard.role:
            passed = await _by_role(calls, guard.role, passed)
        else:
            passed = await _by_function(calls, guard, passed)
        if stopped := passed.count(None) - before.count(None):
            log.warning("memory left out", guard=guard.check or guard.role or guard.handler, values=stopped)
    return passed


async def _by_function(calls: "Calls", guard: Guard, values: list[Any]) -> list[Any]:
    """All verdicts share one entry of the journal."""
    session, name = calls.session, f"guard {guard.handler} on memory"
    function = calls.kit.library.guards[guard.handler or ""]

    async def ask(value: Any) -> Verdict | None:
        try:
            return Verdict.model_validate(await function(value, Context.for_tool(session.request, name)))
        except _WRONG_FORM:
            return None
        except Exception:  # noqa: BLE001 - a guard that gives no verdict lets nothing through
            return _NO_VERDICT

    async def compute() -> list[Any]:
        adapter = _Adapter(ask, session.payload)
        return [await adapter.passed(value) for value in values]

    passed: list[Any] = ANY_JSON.plain((await session.checkpoint(name, values, compute)).result)
    return passed


async def _by_role(calls: "Calls", role: str, values: list[Any]) -> list[Any]:
    """Each verdict is a task. So a value that the role cannot take is judged as one text, and not text by text."""
    session = calls.session

    async def read_schema() -> Any:
        return await calls.kit.delegate_schema(session, role)

    takes = DeclaredType.of((await session.checkpoint(f"input of {role}", None, read_schema)).result, "value")

    def fits(value: Any) -> bool:
        try:
            takes.load(value)
        except InvalidInput:
            return False
        return True

    async def ask(value: Any) -> Verdict | None:
        if not fits(value):
            return None
        key = session.journal.key("guard on memory", role, value)
        settlement, _ = await session.wait(key, Delegation(role=role, input=value, guards=True))
        try:
            return _NO_VERDICT if settlement.error else DeclaredType.of(Verdict, "verdict").load(settlement.output)
        except InvalidInput:
            return _NO_VERDICT

    adapter = _Adapter(ask, session.payload)

    async def passed(value: Any) -> Any:
        if value is None or (adapter.is_like_input(value) and fits(value)):
            return await adapter.passed(value, whole=True)
        text = words_of(value)
        return value if (screened := await adapter.passed(text)) == text else screened

    return list(await asyncio.gather(*map(passed, values)))


class _Adapter:
    """Shows one guard any value in the form that the guard was written for."""

    def __init__(self, ask: _Ask, task_input: Any) -> None:
        self._ask_guard, self._input = ask, task_input
        self._places = sorted(_strings(task_input, ()), key=lambda place: -len(place[1]))[:_MOST_FIELDS]
        self._free: asyncio.Future[list[_Path]] | None = None
        self._verdicts: dict[str, asyncio.Future[Verdict | None]] = {}

    def is_like_input(self, value: Any) -> bool:
        if isinstance(value, dict) and isinstance(self._input, dict):
            return not value.keys().isdisjoint(self._input)
        return isinstance(value, list) and isinstance(self._input, list)

    async def passed(self, value: Any, *, whole: bool = False) -> Any:
        """With `whole`, the guard is taken to look at every field of a value that is like the input."""
        try:
            return await self._value(value, whole)
        except _Stopped:
            return None

    async def _ask(self, value: Any) -> Verdict | None:
        if (key := jsonvalue.fingerprint(value)) not in self._verdicts:
            self._verdicts[key] = asyncio.ensure_future(self._ask_guard(value))
        return await self._verdicts[key]

    async def _value(self, value: Any, whole: bool) -> Any:
        if self.is_like_input(value) and (verdict := await self._ask(value)):
            value = _after(verdict, value)
            if whole or not (isinstance(value, dict) and isinstance(self._input, dict)):
                return value
            return {key: each if key in self._input else await self._texts(each) for key, each in value.items()}
        return await self._texts(value)

    async def _texts(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: await self._value(each, False) for key, each in value.items()}
        if isinstance(value, list):
            return [await self._value(each, False) for each in value]
        if value is None or isinstance(value, bool) or value == "":
            return value
        screened = await self._text(str(value))
        return value if screened == str(value) else screened

    async def _text(self, text: str) -> str:
        self._free = self._free or asyncio.ensure_future(self._free_texts())
        if not (paths := await self._free):  # A guard of an input without free text may have nothing to say about text.
            if self._places and (own := await self._ask(self._input)):
                _after(own, self._input)  # If a person let this input pass, no probe could, so nothing is known.
            verdict = await self._ask(text)
            return words_of(_after(verdict, text)) if verdict else text
        for path in paths:
            filled = _with(self._input, path, text)
            found = _at(_after(await self._ask(filled) or _NO_VERDICT, filled), path)
            if found is None:
                raise _Stopped
            text = words_of(found)
        return text

    async def _free_texts(self) -> list[_Path]:
        """The places in the task's input where the guard accepts other words. An id or a choice is not one."""
        if isinstance(self._input, str):
            return [()]
        free = await asyncio.gather(*(self._is_free(path, text) for path, text in self._places))
        return [path for (path, _), is_free in zip(self._places, free, strict=True) if is_free]

    async def _is_free(self, path: _Path, text: str) -> bool:
        """The second probe is for a text that is at the guard's limit of length, or that the guard objects to."""
        for probe in (f"{text} {_PROBE}.", f"{_PROBE} a lot."):
            verdict = await self._ask(_with(self._input, path, probe))
            kept = verdict and _PROBE.lower() in words_of(_at(verdict.value, path)).lower()
            if verdict and (verdict is _NO_VERDICT or verdict.action == "pass" or kept):
                return True
        return False


def _after(verdict: Verdict, value: Any) -> Any:
    if verdict.action not in ("pass", "rewrite"):
        raise _Stopped
    return verdict.value if verdict.action == "rewrite" else value


def _strings(value: Any, path: _Path) -> Iterator[tuple[_Path, str]]:
    """Of a list only the first item, as the others have the same form."""
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, dict | list):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value[:1]):
            yield from _strings(each, (*path, key))


def _with(value: Any, path: _Path, text: str) -> Any:
    if not path:
        return text
    changed = value.copy()
    changed[path[0]] = _with(value[path[0]], path[1:], text)
    return changed


def _at(value: Any, path: _Path) -> Any:
    try:
        for key in path:
            value = value[key]
    except (LookupError, TypeError):
        return None
    return value
