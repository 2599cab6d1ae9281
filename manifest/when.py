"""Tools that share a route are told apart by strings in the request's JSON body, or their absence.

The price must be for what the app will read. So whatever it might read otherwise is refused.
"""

import re
from collections.abc import Iterable, Mapping
from urllib.parse import parse_qsl

import msgspec

from tollhouse.manifest.errors import quoted
from tollhouse.manifest.pointers import steps
from tollhouse.wire.strict_json import read_json

_JSON_TYPE = re.compile(r'application/([\w.-]+\+)?json\s*(;\s*charset="?utf-?8"?\s*)?', re.I)
_MEMBERS = msgspec.json.Decoder(dict[str, msgspec.Raw])


class Unclear(ValueError):
    """The request is not for exactly one tool. The message is fit for whoever sent it."""


def check_envelope(pointers: Iterable[str], content_type: str, target: str) -> None:
    if content_type and not _JSON_TYPE.fullmatch(content_type):
        raise Unclear("its Content-Type is not application/json, in UTF-8")
    keys = {_folded(steps(pointer)[0]) for pointer in pointers}
    # Some frameworks merge the query into the body.
    for name, _ in parse_qsl(target.partition("?")[2].replace(";", "&"), keep_blank_values=True):
        if _folded(name.strip(" []").partition("[")[0].rstrip("]")) in keys:
            raise Unclear(f"its query names {quoted(name)} too")


def values_at(pointers: Iterable[str], body: bytes) -> tuple[object, ...]:
    try:
        document = read_json(body)
    except (ValueError, RecursionError) as error:
        raise Unclear(f"its body is not plain JSON: {error}") from None
    return tuple(_value_at(document, pointer) for pointer in pointers)


def _value_at(value: object, pointer: str) -> object:
    """None only if nothing is there."""
    for step in steps(pointer):
        if value is None:
            break
        if not isinstance(value, dict):
            return False
        folded = _folded(step)
        if others := [key for key in value if _folded(key) == folded and key != step]:
            raise Unclear(f"its key {quoted(others[0])} could be read as {quoted(step)}")
        value = value.get(step)
    return value


def _folded(key: str) -> str:
    """Go ignores a key's case, and C whatever follows a zero."""
    return key.partition("\0")[0].upper().casefold()


def with_strings(when: Mapping[str, str | None], arguments: bytes) -> bytes:
    """Adds those that are missing. Raises Unclear if the arguments are for another tool."""
    for pointer, value in when.items():
        if value is None:
            continue
        try:
            arguments = _with_string(arguments, steps(pointer), value)
        except ValueError:
            raise Unclear(f"{pointer} must be {quoted(value)} for this tool, or absent") from None
    return arguments


def _with_string(text: bytes | msgspec.Raw | None, path: list[str], value: str) -> bytes:
    if not path:
        if text is not None and msgspec.json.decode(text, type=str) != value:
            raise ValueError
        return msgspec.json.encode(value)
    members = _MEMBERS.decode(b"{}" if text is None else text)
    members[path[0]] = msgspec.Raw(_with_string(members.get(path[0]), path[1:], value))
    return msgspec.json.encode(members)
