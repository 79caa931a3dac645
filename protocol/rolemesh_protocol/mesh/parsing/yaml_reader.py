"""This module reads YAML text into plain JSON values, and records the line of each."""

import math
import re
from copy import deepcopy
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError

from rolemesh_protocol.bounds import MAX_NESTING, MAX_PAYLOAD_BYTES, MIB
from rolemesh_protocol.key_paths import KeyPath, Mistake, format_path
from rolemesh_protocol.mesh.parsing.yaml_numbers import is_rewritten
from rolemesh_protocol.wording import shorten

_MAX_YAML_BYTES = 1 * MIB
MAX_VALUES = 200_000
"""The most values in the file, counted with every alias expanded."""

_TAG = "tag:yaml.org,2002:"
_QUOTE_EXPRESSION = 'Put quotes around the whole value, like "{{ input.text }}"'
_TOO_DEEP = f"values are nested more than {MAX_NESTING} levels deep"
# These patterns are tried in order on the lines that a syntax error points at.
_LIKELY_FIXES = (
    (r"^```", "Remove the ``` lines that were copied with it"),
    (r"^ *\t|[:-]\t", "Indent and separate with spaces, not tabs"),
    (r"^ *[\u00a0\u3000]|:[\u00a0\u3000]", "Replace the non-breaking or wide spaces with ordinary ones"),
    (r"[{\[][^\"']*\$\{", 'Inside { } or [ ], put quotes around a variable, like "${NAME:-default}"'),
    (r"^[^\"']*\{[{%]", _QUOTE_EXPRESSION),
    (r'"[^"]*\{\{[^}]*"', "Inside double quotes, write the expression's own quotes as single ones"),
    (r"^\s*\w+：", "Write the colon after a key as an ASCII `:` and a space"),
    (r"^\s*\w+:[^\s]", "Put a space after the colon"),
    (r"^\s*\w+: [^\"'{\[]*: ", "Put quotes around a value that holds `: `, or start a new line for a key"),
)


@dataclass
class YamlDocument:
    """This holds the data of a YAML file, the line of each key, and the mistakes that were found in reading it."""

    data: Any = None
    lines: dict[KeyPath, int] = field(default_factory=dict)
    mistakes: list[Mistake] = field(default_factory=list)
    rewritten: dict[KeyPath, str] = field(default_factory=dict)
    """The text as written, for each number that YAML has read with other digits."""


class _Unreadable(Exception):
    """The file has a mistake after which reading cannot continue."""

    def __init__(self, line: int, problem: str, fix: str) -> None:
        self.mistake = Mistake((), problem, fix, line)


def read_yaml(text: str) -> YamlDocument:
    return deepcopy(_read(text))


@lru_cache(maxsize=1)  # The local stack reads a mesh file once for all the processes that it forks.
def _read(text: str) -> YamlDocument:
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = MAX_NESTING
    yaml.composer.warn_double_anchors = False
    reader = _Reader(yaml)
    try:
        reader.document.data = reader.value(_compose(yaml, text), ())
    except _Unreadable as error:
        reader.document.mistakes.append(error.mistake)
    return reader.document


def _compose(yaml: YAML, text: str) -> Node:
    if len(text.encode(errors="replace")) > _MAX_YAML_BYTES:
        limit = f"{_MAX_YAML_BYTES // MIB} MiB"
        raise _Unreadable(1, f"the file is larger than {limit}", "Pass data as a run's input instead")
    try:
        root: Node | None = yaml.compose(text)
    except MaxDepthExceededError as error:
        raise _Unreadable(error.problem_mark.line + 1, _TOO_DEEP, "Flatten them") from None
    except MarkedYAMLError as error:
        raise _syntax_error(error, text) from None
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        problem = f"YAML does not allow the character U+{error.character:04X}"
        raise _Unreadable(line, problem, "Remove it, and save the file as UTF-8") from None
    except (AssertionError, ValueError, OverflowError) as error:  # a bad %YAML directive or \U escape
        raise _Unreadable(1, f"not valid YAML: {error}", "Check its directives and escapes") from None
    if root is None or root.tag == _TAG + "null":
        raise _Unreadable(1, "the file is empty", "It needs at least a `name`. `rolemesh init` writes an example")
    return root


def _syntax_error(error: MarkedYAMLError, text: str) -> _Unreadable:
    problem = "not valid YAML: " + shorten(", ".join(filter(None, [error.context, error.problem])), 200)
    line = error.problem_mark.line
    start = error.context_mark.line if error.context_mark else line
    if "another document" in problem:
        return _Unreadable(line + 1, "the file holds more than one YAML document", "Remove this `---`")
    if "undefined alias" in problem:
        return _Unreadable(line + 1, problem, "Define the &anchor above it, or quote text that begins with *")
    # An unclosed quote or bracket, or a missing colon, is noticed lines after it.
    opened = bool(re.search("flow|quoted scalar|simple key", error.context or ""))
    lines = re.split(r"\r\n|\r|\n", text)
    for number in (line, start if opened else max(line - 1, 0)):
        written = "".join(lines[number : number + 1])[:500]
        for pattern, fix in _LIKELY_FIXES:
            if re.search(pattern, written):
                return _Unreadable(number + 1, problem, fix)
    if opened:
        return _Unreadable(start + 1, problem, "Look for a missing colon, comma, closing quote or bracket")
    return _Unreadable(line + 1, problem, "Check the indentation and quotes of this line and the one above")


class _Reader:
    """The reader converts YAML nodes to JSON values, within bounds on their number, size and depth."""

    def __init__(self, yaml: YAML) -> None:
        self.document = YamlDocument()
        self._constructor = yaml.constructor
        self._values = 0
        self._characters = 0

    def value(self, node: Node, path: KeyPath) -> Any:
        self.document.lines.setdefault(path, _line(node))
        self._count(node, len(path))
        tag = str(node.tag).removeprefix(_TAG)
        if isinstance(node, MappingNode) and tag == "map":
            result = {}
            for key, (key_node, item) in self._entries(node, len(path)).items():
                self.document.lines[*path, key] = _line(key_node)
                result[key] = self.value(item, (*path, key))
            return result
        if isinstance(node, SequenceNode) and tag == "seq":
            return [self.value(item, (*path, index)) for index, item in enumerate(node.value)]
        if isinstance(node, ScalarNode) and tag in ("str", "timestamp", "value", "merge"):
            return str(node.value)
        if isinstance(node, ScalarNode) and tag in ("null", "bool", "int", "float"):
            return self._scalar(node, path)
        written = tag if tag.startswith("!") else f"!!{tag}"
        self._refuse(node, f"{format_path(path)} has the tag {written}", "Remove it, or quote text that begins with !")
        return None

    def _scalar(self, node: ScalarNode, path: KeyPath) -> Any:
        try:
            value = self._constructor.construct_object(node)
            if not isinstance(value, float) or math.isfinite(value):
                if type(value) in (int, float) and is_rewritten(node.value, value):
                    self.document.rewritten[path] = node.value
                return value
        except (ValueError, LookupError):
            pass
        self._refuse(
            node, f"{format_path(path)} is {shorten(node.value)}, which JSON cannot hold", "Quote it if it is text"
        )
        return None

    def _entries(self, node: MappingNode, depth: int) -> dict[str, tuple[Node, Node]]:
        """Return the nodes of each key and its value, with `<<` merge keys applied."""
        own: dict[str, tuple[Node, Node]] = {}
        merged: dict[str, tuple[Node, Node]] = {}
        for key, item in node.value:
            self._count(key, depth)
            if isinstance(key, MappingNode) and node.flow_style:
                self._refuse(key, "YAML reads an unquoted {{ }} as an object", _QUOTE_EXPRESSION)
            elif not isinstance(key, ScalarNode):
                self._refuse(key, "a key must be text", "Put quotes around it")
            elif key.tag == _TAG + "merge":
                for other in item.value if isinstance(item, SequenceNode) else [item]:
                    self._count(other, depth)
                    if isinstance(other, MappingNode):
                        merged = self._entries(other, depth + 1) | merged
                    else:
                        self._refuse(key, "`<<` can only merge objects", "Write it like `<<: *defaults`")
            elif key.value in own:
                first = _line(own[key.value][0])
                self._refuse(key, f"the key {shorten(key.value)!r} is also on line {first}", "Rename or remove one")
            else:
                own[key.value] = key, item
        return merged | own

    def _count(self, node: Node, depth: int) -> None:
        if depth > MAX_NESTING:
            raise _Unreadable(_line(node), _TOO_DEEP, "Look for an alias inside its own anchor")
        self._values += 1
        self._characters += len(node.value) if isinstance(node, ScalarNode) else 0
        if self._values > MAX_VALUES or self._characters > MAX_PAYLOAD_BYTES:
            limit = f"{MAX_VALUES:,} keys and values or {MAX_PAYLOAD_BYTES // MIB} MiB"
            problem = f"with its aliases written out, the file has more than {limit}"
            raise _Unreadable(_line(node), problem, "Repeat less, or pass data as a run's input")

    def _refuse(self, node: Node, problem: str, fix: str) -> None:
        self.document.mistakes.append(Mistake((), problem, fix, _line(node)))


def _line(node: Node) -> int:
    return int(node.start_mark.line) + 1
