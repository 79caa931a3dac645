"""This module runs a role's input guards on text that the role recalls from memory.

A guard expects a value shaped like the role's input, so an earlier input of that shape is given to it whole. Any other
text, such as an answer, a summary or a memory item, is substituted into the text fields of the task's own input.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import structlog

from rolemesh_agents.calls.journal import Journal, caused_by
from rolemesh_agents.calls.tracker import CallTracker
from rolemesh_agents.functions.context import ContextFactory
from rolemesh_agents.guards.injection import find_injection
from rolemesh_agents.guards.runner import VERDICT, GuardFunction, name_of
from rolemesh_agents.guards.verdict import Verdict
from rolemesh_agents.models.text import words_of
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.conversion.declared_type import ANY_JSON, DeclaredType
from rolemesh_protocol.errors import CallFailed, Code, InvalidInput
from rolemesh_protocol.key_paths import KeyPath, value_at
from rolemesh_protocol.mesh.model import Guard
from rolemesh_protocol.messages.waits import Delegation
from rolemesh_protocol.runs.calls import JournalEntry

log = structlog.get_logger()

_Ask = Callable[[Any], Awaitable[Verdict | None]]
"""This returns a guard's verdict, or None if the guard cannot take a value of that shape."""

_WRONG_FORM = (InvalidInput, TypeError, LookupError, AttributeError, ValueError)
"""A function raises one of these on a value that it was not written for."""

_MAX_FIELDS = 8
_PROBE = "Thanks"
_NO_VERDICT = Verdict(action="block", reason="the guard failed")


class _Blocked(Exception):
    """A guard has not let the value pass."""


@dataclass
class RecalledTextGuards:
    """This class screens recalled values for one attempt. It implements `memory.thread.InputGuards`."""

    guards: Sequence[Guard]
    functions: Mapping[str, GuardFunction]
    input_schema: Callable[[str], Awaitable[dict[str, Any]]]
    task_input: Any
    context_for: ContextFactory
    journal: Journal
    tracker: CallTracker

    @property
    def names(self) -> list[str | None]:
        return [name_of(guard) for guard in self.guards]

    async def screen(self, values: Sequence[Any]) -> list[Any]:
        """Return each value as the guards let it pass, or None in its place.

        No verdict fails the task or asks a person, because every later run would recall the same text. A spent budget
        or cap does fail it, since that says nothing about the text, and a summary would leave the text out for good.
        """
        passed = list(values)
        for guard in self.guards:
            missing = passed.count(None)
            if missing == len(passed):
                break
            if guard.check == "injection":
                passed = [None if find_injection(value) else value for value in passed]
            elif guard.role:
                passed = await self._screen_by_role(guard.role, passed)
            else:
                passed = await self._screen_by_function(guard.handler or "", passed)
            if blocked := passed.count(None) - missing:
                log.warning("memory left out", guard=name_of(guard), values=blocked)
        return passed

    async def _screen_by_function(self, reference: str, values: list[Any]) -> list[Any]:
        """All verdicts share one journal entry."""
        name = f"guard {reference} on memory"

        async def ask(value: Any) -> Verdict | None:
            try:
                return Verdict.model_validate(await self.functions[reference](value, self.context_for(name)))
            except _WRONG_FORM:
                return None
            except Exception:  # noqa: BLE001 - a guard that gives no verdict lets nothing through
                return _NO_VERDICT

        async def compute() -> list[Any]:
            adapter = _GuardAdapter(ask, self.task_input)
            return [await adapter.passed(value) for value in values]

        return list(ANY_JSON.plain((await self.tracker.checkpoint(name, values, compute)).result))

    async def _screen_by_role(self, role: str, values: list[Any]) -> list[Any]:
        """Each verdict costs a task. So a value that the role cannot take is judged as one text, not field by field."""
        schema = await self.tracker.checkpoint(f"input of {role}", None, partial(self.input_schema, role))
        input_type = DeclaredType.of(schema.result, "value")
        over_budget: list[tuple[str, JournalEntry]] = []

        async def ask(value: Any) -> Verdict | None:
            if not input_type.accepts(value):
                return None
            key = self.journal.next_key("guard on memory", role, value)
            settlement, entry = await self.tracker.wait(key, Delegation(role=role, input=value, guards=True))
            if settlement.error and settlement.error.code == Code.BUDGET_EXCEEDED:
                over_budget.append((settlement.error.message, entry))
            try:
                return _NO_VERDICT if settlement.error else VERDICT.load(settlement.output)
            except InvalidInput:
                return _NO_VERDICT

        adapter = _GuardAdapter(ask, self.task_input)

        async def passed(value: Any) -> Any:
            if value is None or (adapter.is_like_input(value) and input_type.accepts(value)):
                return await adapter.passed(value, whole=True)
            text = words_of(value)
            screened = await adapter.passed(text)
            return value if screened == text else screened

        screened = list(await asyncio.gather(*map(passed, values)))
        if over_budget:
            messages, entries = zip(*over_budget, strict=True)
            raise caused_by(CallFailed(Code.BUDGET_EXCEEDED, f"guard {role} failed: {messages[0]}"), *entries)
        return screened


class _GuardAdapter:
    """The adapter shows any value to one guard, in the shape that the guard was written for."""

    def __init__(self, ask: _Ask, task_input: Any) -> None:
        self._ask_guard = ask
        self._input = task_input
        self._places = sorted(_strings(task_input, ()), key=lambda place: -len(place[1]))[:_MAX_FIELDS]
        self._text_fields: asyncio.Future[list[KeyPath]] | None = None
        self._verdicts: dict[str, asyncio.Future[Verdict | None]] = {}

    def is_like_input(self, value: Any) -> bool:
        if isinstance(value, dict) and isinstance(self._input, dict):
            return not value.keys().isdisjoint(self._input)
        return isinstance(value, list) and isinstance(self._input, list)

    async def passed(self, value: Any, *, whole: bool = False) -> Any:
        """The screened value, or None. With `whole`, the guard is trusted to check all of an input-like value."""
        try:
            return await self._value(value, whole)
        except _Blocked:
            return None

    async def _ask(self, value: Any) -> Verdict | None:
        if (key := jsonvalue.fingerprint(value)) not in self._verdicts:
            self._verdicts[key] = asyncio.ensure_future(self._ask_guard(value))
        return await self._verdicts[key]

    async def _value(self, value: Any, whole: bool) -> Any:
        if self.is_like_input(value) and (verdict := await self._ask(value)):
            value = _apply(verdict, value)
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
        self._text_fields = self._text_fields or asyncio.ensure_future(self._find_text_fields())
        paths = await self._text_fields
        if not paths:  # The input has no free text, so the guard may have no opinion on text at all.
            if self._places and (own := await self._ask(self._input)):
                # If the guard stops the task's own input, which a person let pass, then the probes prove nothing.
                _apply(own, self._input)
            verdict = await self._ask(text)
            return words_of(_apply(verdict, text)) if verdict else text
        for path in paths:
            filled = _replaced(self._input, path, text)
            found = _at(_apply(await self._ask(filled) or _NO_VERDICT, filled), path)
            if found is None:
                raise _Blocked
            text = words_of(found)
        return text

    async def _find_text_fields(self) -> list[KeyPath]:
        """Find the input's free-text fields: those where the guard accepts other words, unlike an id or a choice."""
        if isinstance(self._input, str):
            return [()]
        free = await asyncio.gather(*(self._is_free_text(path, text) for path, text in self._places))
        return [path for (path, _), is_free in zip(self._places, free, strict=True) if is_free]

    async def _is_free_text(self, path: KeyPath, text: str) -> bool:
        """The second probe is for a text that is at the guard's limit of length, or that the guard objects to."""
        for probe in (f"{text} {_PROBE}.", f"{_PROBE} a lot."):
            verdict = await self._ask(_replaced(self._input, path, probe))
            kept = verdict and _PROBE.lower() in words_of(_at(verdict.value, path)).lower()
            if verdict and (verdict is _NO_VERDICT or verdict.action == "pass" or kept):
                return True
        return False


def _apply(verdict: Verdict, value: Any) -> Any:
    if verdict.action not in ("pass", "rewrite"):
        raise _Blocked
    return verdict.value if verdict.action == "rewrite" else value


def _strings(value: Any, path: KeyPath) -> Iterator[tuple[KeyPath, str]]:
    """Yield each string with its path. Only a list's first item is visited, as the others have the same shape."""
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, dict | list):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value[:1]):
            yield from _strings(each, (*path, key))


def _replaced(value: Any, path: KeyPath, text: str) -> Any:
    if not path:
        return text
    changed = value.copy()
    changed[path[0]] = _replaced(value[path[0]], path[1:], text)
    return changed


def _at(value: Any, path: KeyPath) -> Any:
    try:
        return value_at(value, path)
    except (LookupError, TypeError):
        return None
