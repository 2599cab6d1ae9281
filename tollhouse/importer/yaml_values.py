"""Reads YAML as the JSON that it stands for.

OpenAPI asks for YAML 1.2, with strings for keys. PyYAML's own loaders follow 1.1, where `no` is
false and a date is no string, and they recurse without limit. So only its parser is used.
"""

import math
import re
from collections.abc import Iterator
from typing import Any, NoReturn

import yaml

from tollhouse.manifest.errors import ManifestError, quoted

MAX_VALUES = 5_000_000  # with every alias written out

_WORDS = {
    spelling: value
    for word, value in (("", None), ("~", None), ("null", None), ("true", True), ("false", False))
    for spelling in (word, word.title(), word.upper())
}
_INTEGER = re.compile(r"[-+]?[0-9]{1,400}")
_OTHER_BASE = re.compile(r"0x[0-9a-fA-F]{1,16}|0o[0-7]{1,22}")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")


def parse_yaml(text: str, max_depth: int) -> Any:
    """Raises ManifestError."""
    try:
        return _Builder(yaml.parse(text, yaml.CSafeLoader), max_depth).document()
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise ManifestError(f"{line}not YAML: {error.problem}") from None
    except yaml.YAMLError as error:
        raise ManifestError(f"not YAML: {str(error).splitlines()[0]}") from None


class _Builder:
    def __init__(self, events: Iterator[yaml.Event], max_depth: int) -> None:
        self._events = events
        self._max_depth = max_depth
        self._count = 0
        self._anchors: dict[str | None, tuple[Any, int]] = {}  # each value, and how many it holds

    def document(self) -> Any:
        found = [self._value(e, 0) for e in self._events if isinstance(e, yaml.NodeEvent)]
        if len(found := [each for each in found if each is not None]) > 1:
            raise ManifestError(f"it holds {len(found)} YAML documents, not one")
        return found[0] if found else None

    def _value(self, event: yaml.NodeEvent, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                _refuse(event, f"the alias *{event.anchor} comes before the end of any such anchor")
            value, size = self._anchors[event.anchor]
            self._count += size
            if self._count > MAX_VALUES:
                _refuse(event, f"its aliases stand for more than {MAX_VALUES} values")
            return value
        if depth > self._max_depth:
            _refuse(event, f"it is nested more than {self._max_depth} deep")
        before = self._count
        self._count += 1
        if isinstance(event, yaml.ScalarEvent):
            value = _scalar(event)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, depth + 1) for item in self._members()]
        else:
            value = self._mapping(depth + 1)
        if event.anchor:
            self._anchors[event.anchor] = value, self._count - before
        return value

    def _members(self) -> Iterator[yaml.NodeEvent]:
        while isinstance(event := next(self._events), yaml.NodeEvent):
            yield event

    def _mapping(self, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        members = self._members()
        for event in members:
            key = self._value(event, depth)
            key = event.value if isinstance(event, yaml.ScalarEvent) else key
            value = self._value(next(members), depth)
            if not isinstance(key, str):
                _refuse(event, "a key must be a string")
            if key in own:
                _refuse(event, f"the key {quoted(key)} appears twice")
            if key != "<<":
                own[key] = value
                continue
            for each in reversed(value if isinstance(value, list) else [value]):
                if not isinstance(each, dict):
                    _refuse(event, "only mappings can be merged with <<")
                merged |= each
        return merged | own


def _scalar(event: yaml.ScalarEvent) -> Any:
    text = event.value
    if event.style or event.tag in ("!", "tag:yaml.org,2002:str"):
        return text
    if text in _WORDS:
        return _WORDS[text]
    if _INTEGER.fullmatch(text):
        return int(text)
    if _OTHER_BASE.fullmatch(text):
        return int(text, 0)
    if _FLOAT.fullmatch(text) and math.isfinite(number := float(text)):
        return int(number) if number.is_integer() and abs(number) <= 2**53 else number
    return text


def _refuse(event: yaml.Event, complaint: str) -> NoReturn:
    raise ManifestError(f"line {event.start_mark.line + 1 if event.start_mark else 1}: {complaint}")
