"""Reads JSON strictly: whatever two parsers could read differently is refused."""

import json
import math
from collections.abc import Collection
from decimal import Decimal
from difflib import get_close_matches
from typing import Any, NoReturn, TypeVar

from tollhouse.manifest.errors import ManifestError, member_path, quoted

T = TypeVar("T")

MAX_BYTES = 1024 * 1024
MAX_DEPTH = 64

_KINDS = {str: "a string", bool: "true or false", list: "a list", dict: "an object"}


class _Repeated(dict[str, Any]):
    """An object in which `key` came twice."""

    key: str


def parse_json(text: str, max_depth: int = MAX_DEPTH) -> Any:
    """Raises json.JSONDecodeError on bad syntax, and ManifestError on anything else."""
    try:
        document = json.loads(
            text, object_pairs_hook=_object, parse_float=_number, parse_constant=_not_a_number
        )
        _check_nesting(document, (), max_depth)
        json.dumps(document, ensure_ascii=False).encode()
    except RecursionError:
        raise _too_deep(max_depth) from None
    except UnicodeEncodeError:
        raise ManifestError("a string has half of a surrogate pair") from None
    except json.JSONDecodeError:
        raise
    except (ValueError, ArithmeticError):
        raise ManifestError("a number is out of range") from None
    return document


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            repeated = _Repeated(pairs)
            repeated.key = key
            return repeated
        members[key] = value
    return members


def _number(text: str) -> int | float:
    """5000.0 is 5000, but 5000.00000000000000001 must not round to it."""
    value = float(text)
    if math.isinf(value):
        raise ValueError(text)
    return int(value) if abs(value) <= 2**53 and Decimal(text) == int(value) else value


def _not_a_number(text: str) -> NoReturn:
    raise ManifestError(f"{text} is not a JSON number")


def _too_deep(limit: int) -> ManifestError:
    return ManifestError(f"it is nested more than {limit} deep")


def _check_nesting(value: Any, path: tuple[str | int, ...], limit: int, tool: str = "") -> None:
    if not isinstance(value, dict | list):
        return
    if len(path) >= limit:
        raise _too_deep(limit)
    if len(path) == 2 and path[0] == "tools" and isinstance(value, dict) and "name" in value:
        tool = f"tool {quoted(value['name'])}: "
    if isinstance(value, _Repeated):
        where = ".".join(map(str, (*path[2 if tool else 0 :], value.key)))
        raise ManifestError(f"{tool}the key {quoted(where)} appears twice")
    for key, member in value.items() if isinstance(value, dict) else enumerate(value):
        _check_nesting(member, (*path, key), limit, tool)


class Fields:
    """One JSON object, and where it stands, so that every complaint names its tool and field."""

    def __init__(self, members: object, owner: str = "", path: str = "") -> None:
        self.owner = owner  # such as 'tool "browse": '
        self.path = path
        if not isinstance(members, dict):
            what = f"`{path}`" if path else "it"
            raise ManifestError(f"{owner}{what} must be an object, not {quoted(members)}")
        self.members: dict[str, Any] = members

    def about(self, key: str, complaint: str) -> str:
        return f"{self.owner}`{member_path(self.path, key)}` {complaint}"

    def refuse(self, key: str, wanted: str) -> NoReturn:
        found = f"not {quoted(self.members[key])}" if key in self.members else "and is missing"
        raise ManifestError(self.about(key, f"must be {wanted}, {found}"))

    def get(self, key: str, kind: type[T]) -> T | None:
        """None if the member is absent or null."""
        value = self.members.get(key)
        if value is not None and not isinstance(value, kind):
            self.refuse(key, _KINDS[kind])
        return value

    def text(self, key: str) -> str:
        return self.get(key, str) or ""

    def texts(self, key: str) -> list[str]:
        values = self.members.get(key)
        if values is None:
            return []
        if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
            self.refuse(key, "a list of strings")
        return values

    def child(self, key: str) -> "Fields":
        """Empty if the member is absent or null."""
        return Fields(self.get(key, dict) or {}, self.owner, member_path(self.path, key))

    def only(self, known: Collection[str]) -> None:
        for key in self.members:
            if key not in known:
                raise ManifestError(self.about(key, f"is unknown; use {', '.join(known)}"))

    def misspelt(self, known: Collection[str]) -> list[str]:
        """A remark for each unknown key that resembles a known one."""
        remarks = []
        for key in self.members:
            if key in known:
                continue
            if key.lower() in known:  # Go's JSON reader would obey it
                raise ManifestError(self.about(key, f"is ambiguous; write `{key.lower()}`"))
            if close := get_close_matches(key.lower()[:40], known, n=1, cutoff=0.75):
                remarks.append(self.about(key, f"is ignored; did you mean `{close[0]}`?"))
        return remarks
